from segtrain.cli.main import main

main()
