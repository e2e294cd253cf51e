import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchsuite.cli.flags.files import read_settings
from benchsuite.settings.values import seconds_in

SWEEP = 'models = ["resnet18", "word_lstm"]\ntest = ["eval", "train"]\nbs = [1, 8]\n\n[env]\nOMP_NUM_THREADS = 2\n'


def planned(output):
    return [line.split()[:5] for line in output.splitlines()[3:]]


def test_a_sweep_file_is_its_flags(cli, tmp_path):
    (tmp_path / "night.toml").write_text(SWEEP)
    plan = cli("run", "--sweep", "night.toml", "--dry-run")
    assert plan == cli("run", "resnet18", "word_lstm", "-t", "eval,train", "--bs", "1,8,1", "--dry-run")
    assert len(planned(plan)) == 8
    assert not (tmp_path / "results").exists()


def test_flags_beat_the_sweep_file_which_beats_the_site(cli, tmp_path):
    (tmp_path / "benchsuite.toml").write_text('device = "cuda"\nbs = 3\npartition = "gpu"\n[slurm]\naccount = "us"')
    (tmp_path / "night.toml").write_text('all = true\nbatch-size = 5\nprecision = "bf16"')
    assert planned(cli("run", "resnet18", "--dry-run")) == [["resnet18", "eval", "cuda", "3", "torch_default"]]
    overridden = cli("run", "--sweep", "night.toml", "resnet50", "--precision", "amp", "--dry-run")
    assert planned(overridden) == [["resnet50", "eval", "cuda", "5", "amp"]]


def test_defaults_follow_the_device_and_the_selection(cli):
    rows = planned(cli("run", "--suite", "smoke", "--skip", "word_lstm", "-d", "cpu,cuda", "--dry-run"))
    assert [row[1:4] for row in rows] == [
        ["eval", "cpu", "4"],
        ["eval", "cuda", "8"],
        ["train", "cpu", "4"],
        ["train", "cuda", "16"],
    ]


def test_a_slurm_table_submits_a_sweep_but_not_a_whole_site(tmp_path):
    (tmp_path / "a.toml").write_text("[slurm]\nqos = 'night'")
    assert read_settings(tmp_path / "a.toml") == {"slurm": True, "qos": "night"}
    assert read_settings(tmp_path / "a.toml", site=True) == {"qos": "night"}


def test_a_model_without_pretrained_weights_does_not_stop_a_sweep_that_wants_them(cli):
    assert "2 unsupported" in cli("run", "conformer", "word_lstm", "--weights", "pretrained", expect=1)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "a.toml").write_text(SWEEP)
    (tmp_path / "b.toml").write_bytes(b"\xef\xbb\xbf" + SWEEP.replace("\n", "\r\n").encode())
    assert read_settings(tmp_path / "a.toml") == read_settings(tmp_path / "b.toml")


def test_an_empty_path_is_not_the_file_s_folder(tmp_path):
    (tmp_path / "a.toml").write_text('baseline = ""')
    assert not read_settings(tmp_path / "a.toml")["baseline"]


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "a.toml").write_text('models = "net.py:make"\ndata = "photos"\nweights = "random"\ntime = 01:30:00')
    assert read_settings(tmp_path / "a.toml") == {
        "models": [f"{tmp_path}/net.py:make"],
        "data": f"{tmp_path}/photos",
        "weights": "random",
        "time_s": 5400,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"partiton = 'gpu'", "unknown key 'partiton'. Did you mean partition?"),
        (b"[slurm]\nqueue = 'a'", "unknown key 'queue'"),
        (b"steps = 'many'", "steps: expected a whole number"),
        (b"compile = 'no'", "expected true or false"),
        (b"bs = 1\nbatch_size = 2", "given twice"),
        (b'account = "a\\n#SBATCH --x"', "one line"),
        (b"partition = ['a', 'b']\nsuite = ['a', 'b']", "suite: expected one value"),
        (b"device = cuda", "line 1"),
        ("bs = 1".encode("utf-16"), "UTF-8"),
        (b"#" * (2**20 + 1), "over 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_fault(cli, tmp_path, content, message):
    (tmp_path / "night.toml").write_bytes(content)
    output = cli("run", "--sweep", "night.toml", expect=2)
    assert "night.toml" in output
    assert message in output


@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_slurm_s_ways_of_writing_a_time(days, hours, minutes, seconds):
    assert seconds_in(f"{minutes}") == seconds_in(f"{minutes}m") == 60 * minutes
    assert seconds_in(f"{minutes}:{seconds:02}") == 60 * minutes + seconds
    assert seconds_in(f"{hours}:{minutes}:{seconds}") == 3600 * hours + 60 * minutes + seconds
    assert seconds_in(f"{days}-{hours}:{minutes}") == 86400 * days + 3600 * hours + 60 * minutes
    assert seconds_in(f"{days}-{hours}") == seconds_in(f"{24 * days + hours}h")


def test_a_plan_does_not_call_a_user_s_own_weights_random(cli, tmp_path):
    (tmp_path / "net.py").touch()
    assert cli("run", "net.py:make", "--dry-run").split()[-2:] == ["custom", "custom"]
