"""The wheel's build back end: maturin, with the command and the MPI plug-ins added.

A front end may pass two settings, as in `pip wheel . --config-settings profile=dev`:

    profile   the Cargo profile; `release` by default
    from      a folder that has the command and the plug-ins, which are then not built
"""

import fcntl
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import maturin

Settings = Mapping[str, str] | None

_PACKAGES = ("nearwire-cli", "nearwire-libfabric", "nearwire-mpi", "nearwire-openmpi")
# Not `lib`, which `pip install --target` drops.
_PLACES = {
    "nearwire": "scripts",
    "libnearwire_btl.so": "data/libexec/nearwire",
    "libnearwire_fi.so": "data/libexec/nearwire",
    "libnearwire_mpi.so": "data/libexec/nearwire",
}


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    options = _Options(config_settings)
    with _staged(options.binaries()):
        return maturin.build_wheel(wheel_directory, options.for_maturin, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    options = _Options(config_settings)
    with _staged(options.binaries()):
        return maturin.build_editable(wheel_directory, options.for_maturin, metadata_directory)


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    options = _Options(config_settings)
    with _staged({}):
        return maturin.prepare_metadata_for_build_wheel(metadata_directory, options.for_maturin)


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    _require_cargo()
    with _staged({}):
        return maturin.build_sdist(sdist_directory, config_settings)


class _Options:
    def __init__(self, settings: Settings) -> None:
        _require_cargo()
        rest = dict(settings or {})
        self._profile = f"--profile={rest.pop('profile', 'release')}"
        self._built = rest.pop("from", None)
        # maturin's own options, such as a target or a tag, would hold for the module alone.
        if rest:
            sys.exit(f"nearwire's build takes the settings profile and from, not {', '.join(rest)}")
        self.for_maturin = {"maturin.build-args": [self._profile]}

    def binaries(self) -> dict[str, Path]:
        files = self._build() if self._built is None else list(Path(self._built).glob("*"))
        found = {file.name: file for file in files if file.name in _PLACES and file.is_file()}
        if missing := [name for name in _PLACES if name not in found]:
            sys.exit(f"the wheel needs {', '.join(missing)} from {self._built or 'cargo build'}")
        return found

    def _build(self) -> list[Path]:
        command = ["cargo", "build", "--locked", self._profile]
        command += [f"--package={package}" for package in _PACKAGES]
        command += ["--message-format=json-render-diagnostics"]
        cargo = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if cargo.returncode != 0:
            sys.exit("cargo could not build nearwire's command and MPI plug-ins")
        messages = map(json.loads, cargo.stdout.splitlines())
        return [Path(file) for message in messages for file in message.get("filenames", [])]


def _require_cargo() -> None:
    if not shutil.which("cargo"):
        sys.exit("building nearwire needs Rust, and cargo is not on PATH; install it with rustup")


@contextmanager
def _staged(binaries: Mapping[str, Path]) -> Iterator[None]:
    """Lays the binaries out as the wheel's data, for one build of this checkout at a time."""
    folder = Path(maturin.get_config()["data"])
    with open(__file__, "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(folder, ignore_errors=True)
        try:
            folder.mkdir(parents=True)
            for name, file in binaries.items():
                place = folder / _PLACES[name]
                place.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, place)
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
