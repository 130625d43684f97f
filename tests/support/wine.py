"""Windows' CPython under Wine, with a plain install of the SDK. `.ci/install-windows` installs both."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.needs import lacking

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".windows"
DRIVE = FOLDER / "wine/drive_c"
WINE, SERVER = "/usr/lib/wine/wine64", "/usr/lib/wine/wineserver"
PYTHON = FOLDER / "venv/Scripts/python.exe"
VARIABLES = {
    "WINEPREFIX": str(FOLDER / "wine"),
    # No Mono, Gecko or debugger, and Microsoft's own C runtime, of which Wine's lacks parts that NumPy calls.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",
    "WINEDEBUG": "-all",
    "LC_ALL": "C.UTF-8",  # For the names of files. Programs see the code page 1252.
    "PYTHONUNBUFFERED": "",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": "C:\\bytecode",
    "TRANSFORMERS_VERBOSITY": "error",
}


@contextmanager
def wine_running():
    """Wine's own processes start first, or they would inherit a test's pipes and keep them open."""
    if not (FOLDER / "installed").exists():
        lacking("Windows' Python is not installed: run make test-windows")
    quiet = {"env": os.environ | VARIABLES, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    subprocess.run([SERVER, "--persistent=60"], **quiet, stderr=subprocess.DEVNULL)
    subprocess.run([WINE, "wineboot"], **quiet, stderr=subprocess.DEVNULL, check=True)
    try:
        yield
    finally:
        subprocess.run([SERVER, "--kill"], **quiet)


class Windows:
    """A working folder on drive C, with a space and an accent in its name."""

    def __init__(self, service):
        self.temporary = tempfile.TemporaryDirectory(prefix="Zoë's work ", dir=DRIVE)
        self.folder = Path(self.temporary.name)
        self._service = {"TINSMITH_URL": service.url, "TINSMITH_API_KEY": service.key}

    def path(self, name):
        return "C:\\" + str((self.folder / name).relative_to(DRIVE)).replace("/", "\\")

    def start(self, *arguments, math=False, **variables):
        """Python with these arguments. It runs the checkout's code, and with `math` has that extra."""
        folders = [ROOT / "sdk", *[FOLDER / "math"] * math]
        variables |= VARIABLES | self._service | {"PYTHONPATH": ";".join(f"Z:{folder}" for folder in folders)}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [WINE, PYTHON, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=os.environ | variables, **pipes, start_new_session=True)

    def python(self, *arguments, code=0, given=b"", **options):
        """What it prints, or its complaint if it is to end with another `code` than 0."""
        process = self.start(*arguments, **options)
        out, err = (stream.decode() for stream in process.communicate(given))
        assert process.returncode == code and "Traceback" not in err, out + err
        return err if code else out

    def tinsmith(self, *arguments, code=0, **options):
        said = self.python("-m", "tinsmith", *arguments, code=code, **options)
        return json.loads(said) if "--json" in arguments and not code else said
