"""Seeded fuzzing of every file format: a corrupt file causes no crash, hang, traceback or missing row.

DEMUR_FUZZ_COUNT sets the number of corrupt files and DEMUR_FUZZ_SEED the seed. `-s` prints the outcomes by format:

    DEMUR_FUZZ_COUNT=2000 pytest tests/test_fuzz.py -s
"""

import os
import subprocess
import sys

import pandas as pd
import pytest
from sample_files import write_fuzz_corpus, write_sample_files

CORRUPT_FILE_COUNT = int(os.environ.get("DEMUR_FUZZ_COUNT", 150))
SEED = int(os.environ.get("DEMUR_FUZZ_SEED", 0))
STARTUP_TIMEOUT_SECONDS, TIMEOUT_SECONDS_PER_FILE = 120, 1


@pytest.fixture(scope="module")
def sample_paths(tmp_path_factory):
    return write_sample_files(tmp_path_factory.mktemp("samples"))


def assert_no_file_is_lost(rows, corpus_directory, intact_paths):
    assert set(rows["path"]) == set(map(str, corpus_directory.iterdir()))
    intact_rows = rows[rows["path"].isin(list(map(str, intact_paths)))]
    assert intact_rows["path"].nunique() == len(intact_paths) > 0
    assert intact_rows["reason"][intact_rows["decision"] == "error"].tolist() == []


def count_outcomes(rows):
    """Return the number of corrupt files for each sample file and outcome."""
    last_rows = rows[rows["path"].str.contains("-corrupt-")].groupby("path").last()
    outcomes = last_rows["reason"].str.extract("(crashed|was stopped|too much memory)")[0]
    decisions = last_rows["decision"].replace({"accept": "scored", "defer": "scored", "error": "rejected"})
    sample_names = last_rows.index.str.split("-corrupt-").str[1]
    return pd.crosstab(sample_names, outcomes.fillna(decisions), rownames=["file"], colnames=["outcome"], margins=True)


def test_score_command_survives_corrupt_files(sample_paths, guard_file, tmp_path):
    corpus_directory, output_path = tmp_path / "corpus", tmp_path / "rows.csv"
    intact_paths = write_fuzz_corpus(corpus_directory, sample_paths, CORRUPT_FILE_COUNT, SEED)
    result = subprocess.run(
        [sys.executable, "-m", "demur", "score", guard_file, corpus_directory, "-o", output_path],
        capture_output=True,
        text=True,
        timeout=STARTUP_TIMEOUT_SECONDS + TIMEOUT_SECONDS_PER_FILE * CORRUPT_FILE_COUNT,
    )
    assert output_path.exists() and result.returncode >= 0 and "Traceback" not in result.stderr, result
    assert not result.stdout and len(result.stderr.splitlines()) < 30, f"a decoder wrote to the terminal: {result}"
    rows = pd.read_csv(output_path, keep_default_na=False)
    assert_no_file_is_lost(rows, corpus_directory, intact_paths)
    print(f"\n{count_outcomes(rows).to_string()}\nAll {len(intact_paths):,} intact files were scored.")


@pytest.mark.filterwarnings("ignore")
def test_guard_score_survives_corrupt_files(sample_paths, guard, tmp_path):
    intact_paths = write_fuzz_corpus(tmp_path, sample_paths, 3 * len(sample_paths), seed=1)
    assert_no_file_is_lost(guard.score(tmp_path), tmp_path, intact_paths)
