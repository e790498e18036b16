"""The benchmarks of the core run, and the GPU trace packs as well as the docs say."""

import json
import os
from pathlib import Path

import pytest

from hasched.model.errors import Invalid
from hasched_soak.bench import core, gpu_packing, rounds

NODES = "sn,cpu_milli,memory_mib,gpu,model\na,8000,1000,1,T4\nb,8000,1000,1,T4\n"
PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\np,1500,10,1,400,\n"


def allocated(capsys, *arguments):
    assert gpu_packing.main([*map(str, arguments), "--json"]) == 0
    return [row["allocated"] for row in json.loads(capsys.readouterr().out)["chains"]]


def test_the_core_benchmarks_give_their_figures():
    assert core.placements(hosts=20)["placed"] > 150
    assert core.blocked_round(pending=1500, hosts=10)["pending"] >= 1400
    assert 100 < core.pending_memory(2000)["bytes_per_job"] < 1000
    first = core.first_placement(5)
    assert (first["placed"], first["placement_ms"] > 0) == (5, True)


def test_the_benchmarks_of_rounds_do_the_work_that_they_time():
    figures = [*rounds.shapes(1), *rounds.join(1), *rounds.join(20), *rounds.fairshare(20)]
    assert [figure.name for figure in figures if figure.value <= 0] == []


def test_two_gpu_shares_of_40_percent_fill_a_gpu_to_80(tmp_path, capsys):
    nodes, pods = tmp_path / "nodes.csv", tmp_path / "pods.csv"
    nodes.write_text(NODES.replace("\n", "\r\n"), encoding="utf-8-sig")
    pods.write_text(PODS)
    assert allocated(capsys, nodes, pods, "--seeds", 1) == [0.8] * len(gpu_packing.CHAINS)
    with pytest.raises(Invalid, match="node list first"):
        gpu_packing.main([str(pods), str(nodes)])


@pytest.mark.slow
def test_the_default_fills_the_alibaba_trace_and_places_large_jobs(capsys):
    folder = Path(os.environ.get("HASCHED_TEST_DATA", ""))
    files = [folder / "openb_node_list_gpu_node.csv", folder / "openb_pod_list_default.csv"]
    if not all(file.exists() for file in files):
        pytest.skip("set HASCHED_TEST_DATA to a folder with Alibaba's openb_*.csv")
    assert allocated(capsys, *files, "--seeds", 1, "--chain", gpu_packing.CHAINS[-1])[0] > 0.95
    gpu_packing.main([*map(str, files), "--json", "--seeds=1", "--chain=default", "--chain=binpack/numa,spread"])
    default, binpack = json.loads(capsys.readouterr().out)["chains"]
    assert default["allocated"] >= 0.954
    assert default["large_placed"] >= binpack["large_placed"]
    assert default["without_gpus_placed"] >= binpack["without_gpus_placed"]
