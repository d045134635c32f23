"""The files that Lamina writes open whole, and are saved again as they were."""

import json
from pathlib import Path

import pytest

from lamina import LaminaError
from lamina.bench.results import Results
from lamina.bench.routing_record import RoutingFile, RoutingRecord
from lamina.loader.calibration.statistics import Statistics

FIXTURES = Path(__file__).parents[2] / "fixtures"
MODELS = {"bench": Results, "layers": Results, "plan": Results, "statistics": Statistics, "routing": RoutingFile}


def fixture(kind):
    return json.loads((FIXTURES / f"{kind}-1.json").read_text())


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "given.json").write_text(json.dumps(content))
        return tmp_path / "given.json"

    return save


@pytest.mark.parametrize("kind", MODELS)
def test_a_round_trip_keeps_unknown_keys(saved, tmp_path, kind):
    content = fixture(kind) | {"later": {"key": [1, None]}, "self": 2}
    for item in content.get("cells") or content.get("records") or content["Nodes"].values():
        item["later"] = None
    MODELS[kind].read(saved(content)).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == content


def test_odd_values_in_a_cell_are_kept(saved):
    odd = {"index": "first", "controls": None, "samples": {"run_times": 3}, "profile": {"decode": [{"op": 1}]}}
    content = fixture("bench") | {"cells": [{"settings": {}, "metrics": {}} | odd, {"settings": {}, "error": None}]}
    assert Results.read(saved(content)).to_dict() == content


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        *((kind, key) for kind in ("bench", "statistics", "routing") for key in ("format", "kind")),
        *(("bench", key) for key in ("machine", "versions", "cells")),
        ("statistics", "Nodes"),
        ("routing", "experts"),
    ],
)
def test_a_file_that_lacks_a_key_is_refused(saved, kind, key):
    content = fixture(kind)
    del content[key]
    with pytest.raises(LaminaError, match=r"given\.json is not a"):
        MODELS[kind].read(saved(content))


@pytest.mark.parametrize("cells", [[], [{"settings": {}}], [{"metrics": {}}], [{"settings": {}, "metrics": []}]])
def test_a_result_without_whole_cells_is_refused(saved, cells):
    with pytest.raises(LaminaError, match="is not a result file"):
        Results.read(saved(fixture("bench") | {"cells": cells}))


@pytest.mark.parametrize("kind", MODELS)
def test_a_later_format_asks_for_an_upgrade(saved, kind):
    with pytest.raises(LaminaError, match="format 2, from a later Lamina"):
        MODELS[kind].read(saved(fixture(kind) | {"format": 2}))


def test_a_routing_record_survives_saving(tmp_path):
    record = RoutingRecord.read(FIXTURES / "routing-1.json")
    record.save(tmp_path / "again.json")
    again = RoutingRecord.read(tmp_path / "again.json")
    assert [step.tolist() for step in again.steps[1]] == [step.tolist() for step in record.steps[1]]


@pytest.mark.parametrize("change", [{"shape": [7, 2]}, {"shape": [0, 2]}, {"shape": [2**40, 2]}, {"raw_data": "AAAA"}])
def test_a_damaged_routing_record_is_refused(saved, change):
    content = fixture("routing")
    content["records"][0] |= change
    with pytest.raises(LaminaError, match="is not a whole routing record"):
        RoutingRecord.read(saved(content))


def test_a_routing_record_of_an_expert_that_is_not_there_is_refused(saved):
    with pytest.raises(LaminaError, match="is not a whole routing record"):
        RoutingRecord.read(saved(fixture("routing") | {"experts": 2}))


@pytest.mark.parametrize("node", [None, {}, {"inputs": []}, {"inputs": ["1"]}, {"inputs": [-1]}, {"inputs": [1e39]}])
def test_a_bad_measurement_is_refused_only_when_it_is_used(saved, node):
    path = saved(fixture("statistics") | {"Nodes": {"bad": node, "good": {"inputs": [2.5]}}})
    statistics = Statistics.read(path)
    assert statistics.input_amax("good", path) == 2.5
    with pytest.raises(LaminaError, match="no valid measurement of bad"):
        statistics.input_amax("bad", path)
