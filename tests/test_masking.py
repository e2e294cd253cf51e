"""No secret is stored, and no ordinary setting is taken for one."""

import json
import shlex
import time
from dataclasses import replace
from pathlib import Path

import pytest
from cluster import Cluster, why_not
from commands import QUICK
from simulated import RELEASED
from training_scripts import training

from benchsuite import masking
from benchsuite.analysis.environment import settings
from benchsuite.masking import LEFT_OUT, masked, masked_arguments, masked_source
from benchsuite.results import store
from benchsuite.results.spec import RunSpec


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    for name in ("_known", "seen_in_code"):
        monkeypatch.setattr(masking, name, set())


@pytest.mark.parametrize(
    "words",
    [
        "--hub-token §", "--hf_token=§", "--password §", "--db-pass §", "--apiKey §", "--use_auth_token §", "--token §",
        "logger.api_key=§", "+wandb.secret=§", "--url postgres://me:§@db/runs", "--data s3://b/k?X-Amz-Credential=§&a=b",
        "--header 'Authorization: Bearer §'", """--config '{"lr": 1, "access_token": "§"}'""", "HUB.TOKEN §",
        "--opts a=1,client_secret=§,b=2",
    ],
)  # fmt: skip
def test_a_secret_argument_is_left_out(words):
    assert masked_arguments(shlex.split(words.replace("§", "tiger-Lily7"))) == shlex.split(words.replace("§", LEFT_OUT))


@pytest.mark.parametrize(
    "words",
    [
        "--max-tokens 512 --tokenizer bert-base-uncased --eos-token </s> --pad_token_id 0 --token-mixer attention",
        "--key image --sort-key val_loss_top1 --token-file ~/.token --use_auth_token True --passes 3 --keypoints 17",
        "--revision 5cadaa6c7f9720e1969e10e26d58858aaba9e417 --placeholder_token my-cat-toy --image_key jpg",
        "--model hf_BertForQuestionAnswering --url https://host:8080/a@b --author somebody model.patch=16 --pass 2",
    ],
)
def test_other_arguments_stay(words):
    assert masked_arguments(shlex.split(words)) == shlex.split(words)


@pytest.mark.parametrize(
    ("mask", "text"),
    [
        (masked, "export WANDB_API_KEY=§; module load cuda"),
        (masked, "export PGPASSWORD='§' GITHUB_PAT=§"),
        (masked, "SNOWFLAKE_PASS=§ KAGGLE_KEY=§ mysql -u me -p§"),
        (masked, "Command '['fetch', '--user', 'bob', '--password', '§']' returned 2"),
        (masked, "Command '['curl', '-u', 'bob:§', 'weights.pt']' returned 2"),
        (masked, "curl -u me:§ https://host"),
        (masked_source, 'wandb.login(key="§")'),
        (masked_source, 'os.environ["HF_TOKEN"] = "§"'),
        (masked_source, "requests.post(url, headers={'Authorization': '§'})"),
    ],
)
def test_a_secret_in_a_line_is_left_out(mask, text):
    assert mask(text.replace("§", "tiger-Lily7")) == mask(text.replace("§", LEFT_OUT)) == text.replace("§", LEFT_OUT)


def test_a_variable_named_key_is_a_secret_unless_its_value_is_a_name():
    variables = {"KAGGLE_KEY": "aspenkoala4471", "SORT_KEY": "val_top1", "LABEL_KEY": "target"}
    assert masking.masked_variables(variables) == variables | {"KAGGLE_KEY": LEFT_OUT}


def test_ordinary_code_stays_and_a_random_string_goes():
    for line in ("token = tokens[key]", 'load("runs/resnet50_20260101_120000.pt", key="state_dict")', "f(api_key=key)"):
        assert masked_source(line) == line
    assert masked_source('send("a8Kf02mQ7zLp91xw")') == f'send("{LEFT_OUT}")'


def test_long_text_takes_linear_time():
    """The limit is far above any machine's linear time, and far below a quadratic one."""
    started = time.process_time()
    for piece in ("a", "token=", "a1-", "://a:", '"', "curl ", "--x "):
        masking.masked_output(piece * (100_000 // len(piece)))
    assert time.process_time() - started < 30


def test_a_new_token_is_the_same_benchmark_and_another_database_is_not():
    def of(token, host="db"):
        return settings(RunSpec(model="a.py", script_args=["--token", token], env={"DB": f"pg://u:{token}@{host}/a"}))

    assert of("first-token") == of("second-token") == of(LEFT_OUT) != of("first-token", "other")


def test_an_old_result_s_secret_is_not_repeated(cli, tmp_path):
    old = json.loads(RELEASED.read_text())
    old["spec"]["env"] = {"PGPASSWORD": "tiger-Lily7"}
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert "tiger" not in cli("compare", "old.json", RELEASED) + cli("report", "old.json", "--format", "csv")
    assert "Put the value in its place" in cli("run", "resnet18", "--env", f"PGPASSWORD={LEFT_OUT}", expect=2)
    [result] = store.read(tmp_path / "old.json")
    store.write(tmp_path / "new.json", replace(result, error="refused tiger-Lily7"))
    assert "tiger" not in (tmp_path / "new.json").read_text()


PLANTED = "PLANTED"
SCRIPT = training(
    f'API_KEY = "{PLANTED}source"; import pkg, api_keys; print(sys.argv, dict(os.environ), pkg.ENV)',
    f'x.sum(); time.sleep(0.01); dict(password="{PLANTED}line")',
    after='assert "fail" not in sys.argv, f"no access with {API_KEY} or {sys.argv[2]}"',
)
FLAGS = "--env", f"PGPASSWORD={PLANTED}env", "--env", f"DATABASE_URL=postgres://u:{PLANTED}url@db/a", "--stacks"
FEW = "--processes", "2", "--warmup", "1", "--steps", "3"


def plant(shell, repository):
    top = Path(repository.model).parent
    repository.commit({".gitignore": "api_keys.py\n.env\nlocal.yaml", "train.py": SCRIPT})
    for name in ("pkg", "exp"):
        (top / name).mkdir()
    for name in ("api_keys.py", "pkg/.env", ".secrets.toml", "exp/local.yaml", "elsewhere"):
        (top / name).write_text(f"A = '{PLANTED}file'")
    (top / "pkg" / "link").symlink_to(top / "elsewhere")
    (top / "exp" / "a.py").touch()
    (top / "pkg" / "__init__.py").write_text(
        "import pathlib\nENV = len(pathlib.Path(__file__).with_name('.env').read_text())"
    )
    shell.env |= {"BENCHSUITE_CACHE": str(shell.folder / "cache"), "GITHUB_STEP_SUMMARY": str(shell.folder / "summary")}
    return top / "train.py"


def with_secrets(shell):
    """The mode of each file outside the repository that has one, by its name."""
    files = (path for path in shell.folder.rglob("*") if "my repo" not in path.parts and not path.is_symlink())
    files = (path for path in files if path.is_file() and "packages" not in path.parts)
    return {path.name: path.stat().st_mode & 0o777 for path in files if PLANTED.encode() in path.read_bytes()}


def test_planted_secrets_are_in_no_result_report_or_cache(shell, repository):
    script, arguments = plant(shell, repository), ("--", "--hub-token", f"{PLANTED}argument")
    flags = *FEW, *FLAGS, "--label=net"
    printed = [shell("run", script, *flags, "--view", "line", *arguments)]
    printed += [
        shell("ab", script, *FEW, "--fail-on=broken", f"--b=--env GITHUB_PAT={PLANTED}b", "--json=ab", *arguments)
    ]
    printed += [shell("report", "results", "--format", form, "-o", f"report.{form}") for form in ("html", "md", "csv")]
    assert with_secrets(shell) == {} and LEFT_OUT in json.dumps(shell.results()[0]["profile"]["frames"])
    printed += [shell("run", script, *flags, "--baseline=latest", "--junit=junit", *arguments, "fail", expect=3)]
    assert with_secrets(shell) == {"plan.private": 0o600}
    printed += [shell("resume", "latest", "--failed", expect=3), shell("prune", "--older-than", "0h")]
    assert with_secrets(shell) == {} and PLANTED not in repr([(each.stdout, each.stderr) for each in printed])
    assert "need a secret" in shell("resume", "latest", "--failed", expect=2).stderr


LOADS_SECRETS = """
import argparse, configparser, ctypes
os.environ["DB_PASSWORD"], settings = (open(name).read() for name in ("env", "config"))
(parser := configparser.ConfigParser()).read_dict({"db": {"password": settings}})
cfg = argparse.Namespace(files=[parser])
del parser
print("as", os.environ["DB_PASSWORD"], f"user/{settings}", open("other").read())
"""


@pytest.mark.parametrize("end", ["1 / 0", "ctypes.string_at(0)"], ids=["error", "crash"])
def test_what_a_script_loads_and_prints_reaches_no_report(shell, end):
    for name in ("env", "config", "other"):
        (shell.folder / name).write_text(PLANTED + name)
    (shell.folder / "train.py").write_text(training(LOADS_SECRETS, after=f"number < 4 or {end}"))
    shell("run", "train.py", *QUICK, expect=1)
    shell("report", "latest", "-o", "page.html")
    [log] = shell.folder.glob("results/*/logs/*.log")
    assert f"as {LEFT_OUT} user/{LEFT_OUT} {PLANTED}other" in log.read_text()
    page = (shell.folder / "page.html").read_text()
    assert PLANTED not in page and "most recent call" in page


@pytest.mark.slurm
@pytest.mark.skipif(bool(why_not()), reason=why_not() or "")
def test_a_slurm_job_gets_its_secrets_and_nobody_else(shell, repository):
    script = plant(shell, repository)
    script.write_text(f"{SCRIPT.replace('import pkg', 'assert len(os.environ[str(sys.argv[3])]) == 12; import pkg')}")
    flags = "--slurm", "--cpus=1", "--setup", f"export WANDB_API_KEY={PLANTED}setup", *QUICK, *FLAGS[:4]
    arguments = "--", "--hub-token", f"{PLANTED}argument", "WANDB_API_KEY"
    with Cluster(port=16857) as cluster, cluster.used_by(shell):
        shell("run", script, *flags, *arguments)
        assert with_secrets(shell) == {"train.py": 0o600}  # The uncommitted script, for a later night's pairs.
        failed = shell("run", script, *flags, "--setup", f"false --token {PLANTED}setup", *arguments, expect=1)
    assert f"false --token {LEFT_OUT}" in (printed := failed.stdout + failed.stderr) and PLANTED not in printed
    assert with_secrets(shell) == dict.fromkeys(["train.py", "plan.private", "job.sh"], 0o600)
