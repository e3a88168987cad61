import pytest

from segtrain.io.descriptions import Description, roi_types, type_of_name

NAMES = {
    "GTV": ["GTV", "gtv_mass", "GTVp", "GTV_Mass_CT", "IGTV", "GTV-1"],
    "CTV": ["CTVn_5400"],
    "PTV": ["PTV70", "PTV_High"],
    "ORGAN": ["LeftParotid", "Parotid_L", "Glnd_Submand_R", "SpinalCord", "lungs", "kidney left"],
    "AVOIDANCE": ["SpinalCord_PRV05"],
    "EXTERNAL": ["BODY", "External"],
    "": ["liver_tumour", "Lung-GTV", "PTV-GTV", "PTV_ring", "CTVessel", "class_1", "L", "腫瘍"],
}


@pytest.mark.parametrize("expected", NAMES)
def test_a_name_gives_a_type_only_if_it_is_unambiguous(expected):
    names = NAMES[expected]
    assert {name: type_of_name(name) for name in names} == dict.fromkeys(names, expected)


def test_a_sources_type_comes_first_and_names_make_no_second_external():
    rois = [Description("Body"), Description("skin", "EXTERNAL"), Description("GTV", "CTV")]
    assert roi_types(rois) == ["", "EXTERNAL", "CTV"]
