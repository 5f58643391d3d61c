"""Two torchrun processes on loopback, compared with one process."""

import shutil
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import torch
from PIL import Image
from safetensors.torch import load_file

import demur

TINY_BACKBONE_ARGUMENTS = ["--backbone", "test_resnet", "--weights", "none", "--size", "32", "--precision", "fp32"]


def run_torchrun(*arguments, program=("-m", "demur")):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return subprocess.run([*launch, *map(str, [*program, *arguments])], capture_output=True, text=True, timeout=200)


def test_fit_matches_one_process(run_cli, cell_images, tmp_path):
    options = [
        cell_images / "train",
        *TINY_BACKBONE_ARGUMENTS,
        "--batch-size",
        16,
        "--detectors",
        "fusion,gram,gram-star,knn,react,she",
    ]
    run_cli("fit", *options, "-o", tmp_path / "one")
    result = run_torchrun("fit", *options, "-o", tmp_path / "two")
    assert result.returncode == 0, result.stderr
    single, sharded = (load_file(tmp_path / name) for name in ("one", "two"))
    assert single.keys() == sharded.keys()
    for key in single:
        if key.endswith(("origin", "scale", "low", "high", "damping", "ceiling", "fp32/scores")):
            torch.testing.assert_close(
                sharded[key], single[key], rtol=5e-3, atol=5e-3, msg=lambda text, key=key: key + text
            )


def test_score_matches_one_process_with_uneven_shards_and_an_error(run_cli, guard_file, cell_images, tmp_path):
    shutil.copytree(cell_images / "train", tmp_path / "in")
    (tmp_path / "in" / "lobed" / "broken.png").write_bytes(b"x")
    options = [guard_file, tmp_path / "in", "--batch-size", 16, "-o"]
    run_cli("score", *options, tmp_path / "one.csv")
    assert run_torchrun("score", *options, tmp_path / "two.csv").returncode == 1
    single, sharded = (pd.read_csv(tmp_path / name) for name in ("one.csv", "two.csv"))
    assert (len(single), (single["decision"] == "error").sum()) == (211, 1)
    pd.testing.assert_frame_equal(single, sharded, rtol=1e-3, atol=1e-3)


def test_train_reaches_accuracy_and_logs_once(cell_images, tmp_path):
    recipe = ["--recipe", "dual", "--epochs", 6, "--learning-rate", 0.01]
    result = run_torchrun("train", cell_images / "train", *TINY_BACKBONE_ARGUMENTS, *recipe, "-o", tmp_path / "g")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Epoch 6 of 6") == 1
    assert demur.evaluate(demur.load(tmp_path / "g"), cell_images / "test")["balanced_accuracy"] > 0.55


DECODING_SCRIPT = """
import os, sys, torch
from demur.data import decoding
from demur.data.sources import load_labeled_data
from demur.data.tables import TableOptions
from demur.io.preprocessing import Preprocessing
from demur.utils import distributed

read_frames, names = decoding.read_frames, []
decoding.read_frames = lambda item, *arguments: names.append(item.name) or read_frames(item, *arguments)
with distributed.use_process_group():
    images = decoding.DecodedImages(Preprocessing((32, 32)), 1)
    images.add(load_labeled_data(sys.argv[1], TableOptions()).items)
    pairs = enumerate(range(40))
    sparse = distributed.map_sharded(pairs, lambda part: (n for n, _ in part if not 4 <= n < 8), int, 4)
    result = [names, [record.path for record in images.records], images.read_pixels(range(len(images))), list(sparse)]
torch.save(result, sys.argv[2] + os.environ["RANK"])
"""


def test_each_process_decodes_its_shard_and_receives_all_images(cell_images, tmp_path):
    (tmp_path / "count.py").write_text(DECODING_SCRIPT)
    result = run_torchrun(cell_images / "train", tmp_path / "rank", program=[tmp_path / "count.py"])
    assert result.returncode == 0, result.stderr
    files = sorted(map(str, (cell_images / "train").glob("*/*")))
    ranks = [torch.load(tmp_path / f"rank{rank}", weights_only=False) for rank in (0, 1)]
    assert sorted(ranks[0][0] + ranks[1][0]) == files
    for decoded, paths, pixels, sparse in ranks:
        assert len(decoded) > 64
        assert paths == files
        assert (pixels == np.stack([Image.open(path) for path in files])).all()
        assert sparse == [*range(4), *range(8, 40)]


USER_JOB_SCRIPT = """
import subprocess, sys, torch.distributed as dist
import demur

dist.init_process_group("gloo")
guard_file, output, *inputs = sys.argv[1:]
guard, rank = demur.load(guard_file), dist.get_rank()
guard.score(inputs[rank], output=f"{output}/rank{rank}.csv")
command = [sys.executable, "-m", "demur", "score", guard_file, inputs[rank], "-o", f"{output}/command{rank}.csv"]
subprocess.run(command, check=True, timeout=150)
with demur.use_process_group():
    guard.score(inputs, batch_size=16).to_csv(f"{output}/sharded{rank}.csv", index=False)
dist.destroy_process_group()
"""


def test_call_or_command_in_a_users_job_scores_its_own_inputs(guard, guard_file, cell_images, tmp_path):
    inputs = [cell_images / "val", cell_images / "foreign"]
    (tmp_path / "job.py").write_text(USER_JOB_SCRIPT)
    result = run_torchrun(guard_file, tmp_path, *inputs, program=[tmp_path / "job.py"])
    assert result.returncode == 0, result.stderr
    columns = ["path", "decision"]
    for rank in (0, 1):
        for name, expected_inputs in (("rank", inputs[rank]), ("command", inputs[rank]), ("sharded", inputs)):
            actual = pd.read_csv(tmp_path / f"{name}{rank}.csv")
            assert actual[columns].values.tolist() == guard.score(expected_inputs)[columns].values.tolist()
