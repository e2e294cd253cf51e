"""Real git repositories and real wheels, with a model whose speed they decide."""

import inspect
import subprocess
from zipfile import ZipFile

import toys

SIMULATED_TIME = f"{inspect.getsource(toys.simulate_time)}\nsimulate_time()\n"
# Five equal layers. `import speed` finds a module beside this file, or an installed one.
NET = f"""
import time, torch
import speed

{SIMULATED_TIME}
class Sleeper(torch.nn.Module):
    def __init__(self, ms):
        super().__init__()
        self.ms = ms

    def forward(self, x):
        time.sleep(self.ms / 1000)
        return x

def make(batch_size):
    layers = (Sleeper(speed.MS + getattr(speed, "THIRD_MS", 0) * (number == 2)) for number in range(5))
    return torch.nn.Sequential(*layers), torch.ones(batch_size, 4)
"""
SHORT = ("--warmup", "1", "--steps", "6", "--threshold", "10%")


class Repository:
    def __init__(self, path):
        self.path, self.model = path, f"{path}/net.py:make"
        path.mkdir()
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        settings = ("user.name=test", "user.email=test@example.invalid", "protocol.file.allow=always")
        command = ["git", *(word for setting in settings for word in ("-c", setting)), *map(str, arguments)]
        return subprocess.run(command, cwd=self.path, capture_output=True, text=True, check=True).stdout.strip()

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)

    def commit(self, files=None):
        self.write(files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", "A change")
        return self.git("rev-parse", "HEAD")

    def speed(self, text):
        return self.commit({"net.py": NET, "speed.py": text, ".gitignore": "__pycache__\n"})

    def state(self):
        """Every file, also those of git itself."""
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in self.path.rglob("*")}


def wheels(folder, versions):
    """`versions` has the text of the module `speed` in each. Returns the variables that make pip use only these."""
    folder.mkdir()
    for version, text in versions.items():
        info = f"speed-{version}.dist-info"
        with ZipFile(folder / f"speed-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("speed.py", text)
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: speed\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder.as_uri()}


def leftovers(cache_folder):
    kinds = ("scratch", "installs", "bisections")
    return [path for kind in kinds for path in (cache_folder / kind).glob("[!.]*")]
