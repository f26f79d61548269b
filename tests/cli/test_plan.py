"""braid plan and braid calibrate."""

import csv
import json
import subprocess
import tomllib

import pytest
from conftest import BRAID, long_case

GIBIBYTE = 2**30
LLAMA = '[model]\npreset = "llama-3-8b"\n[train]\nbatch = 2048\nsteps = 1000\n'
GPT3 = '[model]\npreset = "gpt3-2.7b"\n[train]\nbatch = 1024\n'


def nodes(device, count, devices=4, more=""):
    keys = f'device = "{device}"\ncount = {count}\ndevices = {devices}\nnetwork = "100Gbit/s"'
    return f"[[nodes]]\n{keys}\n{more}\n"


@pytest.fixture
def braid(tmp_path):
    def run(*words, status=0, **files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        result = subprocess.run([BRAID, *words], cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stderr if status else result.stdout

    return run


def plans(braid, job, cluster, *words):
    return json.loads(
        braid("plan", "job", "--cluster", "cluster", "--json", *words, job=job, cluster=cluster)
    )["plans"]


def test_lora_fits_llama_3_8b_on_one_24_gb_card(braid):
    job = '[model]\npreset = "llama-3-8b"\nsequence = 2048\n[train]\nbatch = 8\n'
    card = nodes("RTX-4090", 1, 1)
    braid("plan", "job", "--cluster", "cluster", status=3, job=job, cluster=card)
    best = plans(braid, job + "[lora]\nrank = 16\n", card)[0]
    assert best["fullness"] <= 1 and best["peak_bytes"] <= 24 * GIBIBYTE
    base, adapters = 8_030_261_248, 41_943_040
    assert best["bytes"]["weights"] == pytest.approx(2 * base + 6 * adapters, rel=1e-3)
    assert best["bytes"]["optimizer"] == pytest.approx(8 * adapters, rel=1e-3)
    assert "41,943,040 trained" in braid("plan", "job", "--cluster", "cluster")


@pytest.mark.parametrize(
    ("job", "cluster", "devices", "gibibytes"),
    [
        (LLAMA, nodes("A100-40", 8), 32, 40),
        long_case(LLAMA, nodes("A100-40", 20), 80, 40),
        long_case(LLAMA, nodes("A100-40", 32), 128, 40),
        (LLAMA, nodes("A100-40", 8) + nodes("V100-16", 12), 80, 40),
        (GPT3, nodes("V100-16", 4, 8), 32, 16),
        (GPT3.replace("[train]", "sequence = 512\n[train]"), nodes("A10", 1, 3), 3, 22.5),
    ],
)
def test_large_models_get_plans_that_fit_and_are_priced_the_same_when_pasted_back(
    braid, job, cluster, devices, gibibytes
):
    ranked = plans(braid, job, cluster)
    best = ranked[0]
    assert [plan["step_seconds"] for plan in ranked] == sorted(plan["step_seconds"] for plan in ranked)
    assert 0.9 * devices < best["devices"] <= devices
    assert sum(best["bytes"].values()) == best["peak_bytes"] <= gibibytes * GIBIBYTE
    assert best["fullness"] <= 1
    assert sum(best["seconds"].values()) == pytest.approx(best["step_seconds"])
    printed = braid("plan", "job", "--cluster", "cluster")
    assert "Plain data parallelism does not fit" in printed
    assert plans(braid, job + printed[printed.index("[parallel]") :], cluster) == [best]


def test_a_mixed_cluster_gets_stage_degrees_and_their_gain_over_equal_ones(braid):
    job = LLAMA.replace("2048", "512")
    cluster = nodes("A100-80", 1, 8) + nodes("V100-16", 3, 8)
    advice = json.loads(braid("plan", "job", "--cluster", "cluster", "--json", job=job, cluster=cluster))
    best, uniform = advice["plans"][0], advice["best_uniform"]
    assert len(set(best["plan"]["stage_tensor"])) > 1 and "stage_tensor" not in uniform["plan"]
    assert advice["gain_over_uniform"] == pytest.approx(uniform["step_seconds"] / best["step_seconds"] - 1)
    printed = braid("plan", "job", "--cluster", "cluster")
    assert f"one tensor degree for all stages takes {advice['gain_over_uniform']:.1%} longer" in printed
    assert plans(braid, job + printed[printed.index("[parallel]") :], cluster) == [best]


def zoned(*zones):
    return "".join(nodes("A100-80", 1, more=f'zone = "{zone}"\nprice_per_hour = 10') for zone in zones)


LINK = '[[links]]\nzones = ["a", "b"]\nbandwidth = "1Gbit/s"\nlatency = "0.5ms"\nprice_per_gb = 0.02\n'


def test_zones_put_a_pipeline_cut_on_their_link_and_its_traffic_in_the_cost(braid):
    job = GPT3.replace("1024", "256") + "steps = 100\n[parallel]\ndata = 8\ntensor = 1\npipeline = 2\n"
    (best,) = plans(braid, job, zoned("a", "b", "a", "b") + LINK, "--top", "1")
    assert best["plan"]["ranks"] == "0-3,8-11,4-7,12-15"
    assert best["zone_bytes"] == pytest.approx(2 * (256 * 2048 * 2560 * 2 + 50257 * 2560 * 4), rel=0.01), (
        "and the tied weight"
    )
    assert best["job_cost"] == pytest.approx(
        40 * best["job_seconds"] / 3600 + 100 * best["zone_bytes"] * 0.02e-9
    )


def test_when_nothing_fits_it_gives_the_nearest_plan_and_what_would_help(braid):
    message = braid(
        "plan", "job", "--cluster", "cluster", job=LLAMA, cluster=nodes("RTX 4090", 1, 2), status=3
    )
    assert all(words in message for words in ("short", "That plan is", "8 ranks like these"))
    priced = nodes("A100-40", 8, more="price_per_hour = 14.7")
    message = braid("plan", "job", "--cluster", "cluster", "--deadline", "1h", cluster=priced, status=3)
    assert "no plan keeps the deadline" in message
    cheapest = plans(braid, LLAMA, priced, "--objective", "cost", "--deadline", "50h")[0]
    assert cheapest["job_seconds"] <= 50 * 3600


@pytest.mark.parametrize(
    ("cluster", "words"),
    [
        (
            nodes("A100", 2),
            'cluster:2: nodes.device is "A100", but the catalogue has none of that name; '
            'did you mean "A100-40" or',
        ),
        (nodes("H100", 2).replace("Gbit/s", "Gbit"), "cluster:5: nodes.network"),
        (nodes("H100", 2).replace("Gbit/s", "gb/s"), "rate with its unit"),
        (nodes("H100", 2).replace('"100Gbit/s"', "100"), "rate with its unit"),
        (nodes("H100", 2).replace("network", "#"), "nodes.network is missing"),
        (nodes("H100", 2, more='host_memory = "1 ton"'), "size with its unit"),
        (nodes("H100", 2, more="price = 3"), "did you mean nodes.price_per_hour?"),
        (nodes("H100", 2).replace("[[nodes]]", "[nodes]"), "two brackets"),
        ('"nodes.count" = 2', "two brackets"),
        ("", "has no nodes"),
        (zoned("a", "b"), 'add [[links]], with zones = ["a", "b"]'),
        (zoned("a") + nodes("H100", 1), "cluster:8: these nodes have no zone"),
        (zoned("a", "bb") + LINK, 'have the zone "b"; did you mean "bb"?'),
        (zoned("a", "b") + LINK + LINK.replace('"a", "b"', '"b", "a"'), "an earlier link joins them"),
        (zoned("a", "b") + LINK.replace('"b"', '"a"'), "two different zones"),
        (zoned("a", "b") + LINK.replace("0.5ms", "30m"), 'such as "30ms" or "500us"'),
        (zoned("a", "b") + LINK.replace("[[links]]", "[links]"), "write [[links]]"),
    ],
)
def test_a_bad_cluster_file_names_its_fault(braid, cluster, words):
    assert words in braid("plan", "job", "--cluster", "cluster", job=LLAMA, cluster=cluster, status=2)


def test_calibration_recovers_a_slower_machine_and_plan_prices_with_it(braid, tmp_path):
    own = 'memory = "64GiB"\ntflops = 200\nmemory_bandwidth = "1.2TB/s"\nlink = "100GB/s"\n'
    truth = nodes(
        "mine", 2, more=own + "matmul_efficiency = 0.5\nattention_efficiency = 0.33\nmemory_efficiency = 0.47"
    )

    def seconds(cluster, hidden, data, tensor, zero):
        model = f'[model]\npreset = "gpt2-medium"\nlayers = 8\nhidden = {hidden}\nvocab = 8192\n'
        pinned = f"data = {data}\ntensor = {tensor}\npipeline = 2\nzero = {zero}\n"
        pinned += "micro_batch = 4\nrecompute = 1.0\n"
        return plans(braid, f"{model}[train]\nbatch = 64\n[parallel]\n{pinned}", cluster)[0]["step_seconds"]

    with (tmp_path / "runs").open("w", newline="") as file:
        writer = csv.writer(file)
        columns = (
            "gpu gpus_per_node layers heads seq_len vocab precision pp micro_batch global_batch recompute"
        )
        writer.writerow(f"{columns} hidden dp tp zero num_gpus schedule iter_time_s".split())
        shared = ["mine", 4, 8, 16, 1024, 8192, "bf16", 2, 4, 64, "full"]
        for shape in [(1024, 1, 1, 0), (2048, 4, 1, 1), (4096, 1, 4, 0), (4096, 2, 1, 3), (2048, 2, 2, 0)]:
            writer.writerow([*shared, *shape, 2 * shape[1] * shape[2], "1f1b", seconds(truth, *shape)])
        writer.writerow([*shared[:6], "fp8", *shared[7:], 1024, 1, 1, 0, 2, "interleaved", 99])
    printed = braid(
        "calibrate", "runs", "--cluster", "rough", "--output", "fitted", rough=nodes("mine", 2, more=own)
    )
    assert "runs:7 is left out" in printed
    fitted = (tmp_path / "fitted").read_text()
    assert tomllib.loads(fitted)["nodes"][0]["tflops"] == 200
    assert seconds(fitted, 3072, 2, 2, 1) == pytest.approx(seconds(truth, 3072, 2, 2, 1), rel=0.04)

    runs = (tmp_path / "runs").read_text()
    bad = runs.replace("mine", "H100", 1)
    assert "bad:2: gpu is H100" in braid(
        "calibrate", "bad", "--cluster", "rough", "--output", "fitted", bad=bad, status=2
    )
    braid("calibrate", "runs", "--cluster", "rough", "--output", "runs", status=2)
    slow = runs.replace("fp8", "bf16")
    assert "is it in seconds" in braid(
        "calibrate", "slow", "--cluster", "rough", "--output", "fitted", slow=slow, status=2
    )
    braid("plan", "job", "--cluster", "fitted", "--trace", "fitted", status=2)
    assert ((tmp_path / "runs").read_text(), (tmp_path / "fitted").read_text()) == (runs, fitted)


@pytest.mark.parametrize(
    ("preset", "billions"),
    [
        ("bert-xlarge", 0.87),
        ("roberta-xlarge", 1.32),
        ("gpt-neo-2.7b", 2.65),
        ("opt-2.7b", 2.65),
        ("t5-3b", 2.85),
        ("wideresnet-2.4b", 2.36),
    ],
)
def test_each_large_preset_has_a_plan_on_three_a10s(braid, preset, billions):
    job = f'[model]\npreset = "{preset}"\n[train]\nbatch = 96\n'
    text = braid("plan", "job", "--cluster", "cluster", job=job, cluster=nodes("A10", 1, 3))
    assert int(text.split("(")[1].split()[0].replace(",", "")) / 1e9 == pytest.approx(billions, abs=0.01)
    (best, *_) = plans(braid, job, nodes("A10", 1, 3))
    assert 16 * billions * 1e9 / 3 < best["peak_bytes"] < 24 * GIBIBYTE


def test_a_table_of_runs_reads_alike_as_spreadsheets_save_it(braid):
    header = "gpu gpus_per_node layers heads seq_len vocab precision pp micro_batch global_batch recompute"
    header += " hidden dp tp zero num_gpus schedule iter_time_s notes"
    row = "A100-80GB 4 8 16 1024 8192 bf16 2 4 64 full 1024 1 1 0 2 1f1b 1.5 none"
    clean = f"{header}\n{row}\n".replace(" ", ",")

    def fit(text):
        words = ["calibrate", "runs", "--cluster", "cluster", "--output", "fitted"]
        return braid(*words, runs=text, cluster=nodes("A100-80GB", 1))

    expected = fit(clean)
    assert fit(clean.replace(",", ";")) == expected
    assert fit(clean.replace("none", '"two\nlines"')) == expected
    assert fit("Runs of March\n" + clean).replace("runs:3", "runs:2") == expected
