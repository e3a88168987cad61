import pickle

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from segtrain.config import Config, IntensityWindow, apply_overrides, dump_config, load_config
from segtrain.config.draft import SECTIONS
from segtrain.errors import InputError

KEYS = ["name", "output", "seed", *SECTIONS] + [
    f"{section}.{key}"
    for section in SECTIONS
    for key in Config.model_fields[section].annotation.model_fields
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load text as configs/liver.yaml, from the working directory work/."""
    for folder in ("configs", "work"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "configs/liver.yaml").write_bytes(text.encode(encoding))
        return load_config("../configs/liver.yaml", overrides)

    return load


def value_of(config, dotted):
    for name in dotted.split("."):
        config = getattr(config, name)
    return config


def test_one_line_is_a_whole_config(load, tmp_path):
    config = load("data: ../scans")
    assert (config.name, config.output) == ("liver", tmp_path / "work/runs")
    assert config.data.root == tmp_path / "scans"
    assert (config.train.time, config.train.steps, config.engine.save_every) == (3600, None, 120)
    with pytest.raises(ValidationError):
        config.seed = 1


def test_a_folder_or_a_mapping_is_a_config(tmp_path):
    (tmp_path / "Task 4.1").mkdir()
    config = load_config(tmp_path / "Task 4.1", ["data.fold=2"])
    assert (config.name, config.data.root, config.data.fold) == (
        "Task 4.1",
        tmp_path / "Task 4.1",
        2,
    )
    given = {"data": {"root": tmp_path / "Task 4.1"}}
    assert load_config(given, ["data.fold=2"]) == config
    assert given == {"data": {"root": tmp_path / "Task 4.1"}}


def test_paths_start_where_they_were_written(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    text = 'output: out\ndata: {table: "lists\\train.csv"}\ntrain: {init_from: ~/model}'
    config = load(text, "engine.cache=fast\\cache")
    assert config.output == tmp_path / "work/out"
    assert config.data.root == tmp_path / "configs"
    assert config.data.table == tmp_path / "configs/lists/train.csv"
    assert config.train.init_from == tmp_path / "home/model"
    assert config.engine.cache == tmp_path / "work/fast/cache"
    moved = load(text, "data=2024").data
    assert (moved.root, moved.table) == (tmp_path / "work/2024", config.data.table)


def test_a_table_is_also_looked_for_in_the_root(load, tmp_path):
    (tmp_path / "cases.csv").touch()
    assert load("data: {root: .., table: cases.csv}").data.table == tmp_path / "cases.csv"
    (tmp_path / "configs/cases.csv").touch()
    assert load("data: {root: .., table: cases.csv}").data.table == tmp_path / "configs/cases.csv"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_as_windows_saves_it(load, encoding):
    assert load("data: x\r\nname: rénal\r\n", encoding=encoding).name == "rénal"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("name", "007", "007"),
        ("name", "1.10", "1.10"),
        ("name", "no", "no"),
        ("seed", "017", 17),
        ("train.lr", "1e-3", 0.001),
        ("train.steps", "1e4", 10000),
        ("train.time", "1h30m", 5400),
        ("train.mirror", "[pa, IS, AP]", ("AP", "SI")),
        ("train.mirror", "RL", ("LR",)),
        *[("train.mirror", text, ()) for text in ("none", "false", "no", "[]")],
        ("train.augment", "off", "none"),
        ("train.patch", "64", (64,)),
        ("train.patch", "64x48x32", (64, 48, 32)),
        ("train.patch", "64,48,32", (64, 48, 32)),
        ("train.init_from", "null", None),
        ("model.type", "UNet3D", "unet3d"),
        ("model.type", "UNet_2.5D", "unet2.5d"),
        ("model.features", "[8, 16]", (8, 16)),
        ("model.residual", "yes", True),
        ("loss.type", "Generalised Dice", "generalized_dice"),
        ("loss.weights", "[1, .5]", (1, 0.5)),
        ("engine.memory", "16 GiB", 2**34),
        ("engine.device", "CUDA:1", "cuda:1"),
        ("engine.cache", "Auto", "auto"),
        ("data.fold", "ALL", "all"),
        ("data.spacing", "1.5", (1.5, 1.5, 1.5)),
        ("data.spacing", "[1mm, 1, 5 mm]", (1, 1, 5)),
        (
            "data.exclude",
            "{patient: [007, 017, no, 1:30]}",
            {"patient": ("007", "017", "no", "1:30")},
        ),
        ("data.exclude", "[a, 5]", {"id": ("a", "5")}),
        ("data.classes", "{liver: [1, 2], 2: 2}", {"liver": (1, 2), "2": (2,)}),
        ("data.classes", "{background: 0, a: '1'}", {"a": ("1",)}),
        ("data.classes", "[GTV, left lung]", {"GTV": ("GTV",), "left lung": ("left lung",)}),
        ("data.classes", "[1, 4]", {"1": (1,), "4": (4,)}),
        ("data.modality", "{a: MRI, b: auto}", {"a": "mr", "b": "auto"}),
        ("data.window", "auto", None),
        ("data.window", "{centre: -600, width: 1500}", IntensityWindow(center=-600, width=1500)),
        ("data.window", "{ct: {center: 0, width: 1}}", {"ct": IntensityWindow(center=0, width=1)}),
        ("data.images", '{b: "{id}/b", a: "{id}\\a"}', {"b": "{id}/b", "a": "{id}/a"}),
    ],
)
def test_a_value_means_the_same_in_a_file_an_override_and_a_dump(load, key, text, value):
    *section, name = key.split(".")
    lines = f"{section[0]}:\n  {name}: {text}" if section else f"{name}: {text}"
    config = load(lines if section == ["data"] else f"data: .\n{lines}")
    assert value_of(config, key) == value
    assert load("data: .", f"{key}={text}") == config
    assert load(dump_config(config)) == config
    assert apply_overrides(config, []) == config


@pytest.mark.parametrize("pattern", ["{patient}/PET#CT", "{id}", "*.nii", "[a] b/{id}: c", "007"])
def test_patterns_in_overrides_are_taken_as_typed(load, pattern):
    config = load("data: .", f"data.labels={pattern}", f"data.images.ct={pattern}")
    assert (config.data.labels, config.data.images) == (pattern, {"ct": pattern})
    assert load(dump_config(config)) == config


def test_overrides_reach_inside_values_and_sections(load):
    text = "data: {window: {center: 50, width: 400}, classes: {a: 1, b: 2}}\ntrain: {lr: 0.1}"
    config = load(text, "data.window.center=40", "data.classes.b=null", "train={batch_size: 3}")
    assert (config.data.window, config.data.classes) == (
        IntensityWindow(center=40, width=400),
        {"a": (1,)},
    )
    assert (config.train.lr, config.train.batch_size) == (0.1, 3)


def test_an_override_of_one_budget_replaces_the_others(load):
    config = load("data: .\ntrain: {time: 5m}", "train.epochs=2", "train.steps=7")
    assert (config.train.time, config.train.steps, config.train.epochs) == (None, 7, None)
    train = apply_overrides(config, ["train.time=90s"]).train
    assert (train.time, train.steps, train.model_fields_set) == (90, None, {"time"})


def test_only_what_was_set_counts_as_set_and_is_dumped(load, tmp_path):
    config = apply_overrides(load("data: {folds: 5}"), ["engine.memory=1234567891"])
    assert config.model_fields_set == {"name", "output", "data", "engine"}
    assert (config.data.model_fields_set, config.train.model_fields_set) == (
        {"root", "folds"},
        set(),
    )
    assert "fold" in apply_overrides(config, ["data.fold=0"]).data.model_fields_set
    assert yaml.safe_load(dump_config(config)) == {
        "name": "liver",
        "output": (tmp_path / "work/runs").as_posix(),
        "data": {"root": (tmp_path / "configs").as_posix(), "folds": 5},
        "engine": {"memory": "1234567891 B"},
    }
    assert pickle.loads(pickle.dumps(config)) == config


def test_2_5d_takes_two_numbers(load):
    config = load("data: {spacing: [1, 2]}\nmodel: {type: unet2.5d}\ntrain: {patch: 64}")
    assert (config.data.spacing, config.train.patch) == ((1, 2), (64, 64))


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# only this", "is empty"),
        ("- data", "not a mapping"),
        ("seed: 1", "no `data` key"),
        ("data: .\ntrian:\n  time: 1h", r"line 2: .*trian\. Did you mean train\?"),
        ("data: .\ntrain:\n  batchsize: 2", r"line 3: .*Did you mean train.batch_size\?"),
        ("data: .\ntrain:\n  precision: fp16", r"line 3: .*Did you mean engine.precision\?"),
        ("data: .\ntrain:\n  learning_rate: 1", r"Did you mean train.lr\?"),
        ("data: .\ntrain.time: 1h", "line 2: .*indented under `train:`"),
        ("data: .\nseed: 1\nseed: 2", "line 3: seed is repeated, first on line 2"),
        ("data: .\ntrain:\n\ttime: 1h", "line 3: YAML does not allow tabs"),
        ("data: .\ntrain:\n  time: 10", "line 3: train.time: .*Which unit"),
        ("data: .\ntrain:\n  time: 1:30", "line 3: .*not a duration"),
        ("data: .\ntrain: 1h", "line 2: train holds keys"),
        ("data: .\nseed: 1.5", "line 2: seed: .*whole number"),
        ("data: .\nseed: true", "line 2: seed: .*whole number"),
        ("data: .\nname: ../up", "line 2: name: .*cannot name a folder"),
        ("data: .\nloss: {type: dicece2}", r"Did you mean dice_ce\?"),
        ("data:\n  images: {patient}/ct", "line 2: .*Put the pattern in quotes"),
        ("data:\n  images: {patient}", "line 2: .*pattern in quotes"),
        ("data:\n  images: *.nii", "line 2: .*pattern in quotes"),
        ('data:\n  images: "{patient/ct"', "line 2: .*unmatched brace"),
        ('data: "C:\\Users"', "line 1: .*single quotes"),
        ('data: "open\nseed: 1\n', "line 1: this is not valid YAML"),
        ("data: !!python/object/apply:os.getcwd []", "line 1: the tag !!python"),
        (BOMB, "expand too far"),
        ("data: &loop [*loop]", "expand too far"),
        ("data: " + "[" * 600, "not a YAML config"),
        ("data: \0", "not a YAML config"),
        ("data: .\ntrain: {time: 1h, steps: 5}", "line 2: train.steps: train.time is set too"),
        ("data: .\nseed: x\nmodel: {norm: x}", r"(?s)2 problems.*line 2.*line 3"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files_are_refused_with_the_line(load, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        load(text)
    assert "liver.yaml" in str(refusal.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.time"], "not an override"),
        (["train.time="], "has no value"),
        (["trian.time=1h"], r"the override trian.time=1h: .*Did you mean train\?"),
        (["train.lr=nan"], "the override train.lr=nan: .*Give a number"),
        (["data.fold=5"], "no fold 5"),
        (["data.spacing=1,5"], "one number or two"),
        (["model.type=unet3d", "data.spacing=[1, 1]"], "unet3d takes 3"),
        (["model.type=unet3d", "train.patch=[8, 8]"], "unet3d takes 3"),
        (["model.type=unet2.5d", "train.patch=[8, 8, 8]"], "unet2.5d takes 2"),
        (["model.type=unet2.5d", "model.slices=4"], "odd"),
        (["model.type=unet3d", "model.slices=5"], "is for 2.5D"),
        (["model.features=[8]"], "Give 2 or more"),
        (["loss.type=dice", "loss.weights=learned"], "two terms"),
        (["loss.weights=[1]"], "each term"),
        (["loss.weights=[0, 0]"], "not all may be zero"),
        (["data.classes={a: [1, 2], b: 2}", "loss.activation=softmax"], "a and b overlap"),
        (["data.classes={a: 1, b: 1}"], "same values"),
        (["data.classes={a: 1}", "data.ignore=1"], "a value of a"),
        (["data.ignore=0"], "the background"),
        (["data.images.ct=x", "data.modality.pet=pet"], "no channel 'pet'"),
        (["data.window=[-100, 200]"], "a center and a width"),
        (["data.window={center: 1, width: 0}"], "above zero"),
        (["engine.memory=16"], "Which unit"),
        (["engine.device=gpu"], "cuda"),
    ],
)
def test_bad_overrides_and_conflicts_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config({"data": "scans"}, overrides)


def test_a_missing_config_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"absent.yaml does not exist"):
        load_config(tmp_path / "absent.yaml")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(SCALARS, SCALARS, max_size=2)


@given(VALUES)
def test_any_value_of_any_key_loads_or_is_refused(value):
    for key in KEYS:
        *section, name = key.split(".")
        setting = {section[0]: {name: value}} if section else {name: value}
        for source, overrides in (
            ({"data": "x", **setting}, []),
            ({"data": "x"}, [f"{key}={value}"]),
        ):
            try:
                config = load_config(source, overrides)
            except InputError:
                continue
            assert apply_overrides(config, []) == config


def test_only_an_override_narrows_cross_validation_to_one_fold(load):
    text = "data: {root: ., fold: 0}"
    overrides = ("seed=1", "data.fold=null", "data.fold=0", "data={fold: 2}")
    assert [load(text, item).is_one_fold for item in overrides] == [False, False, True, True]
