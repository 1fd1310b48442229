"""Unpacks packages of Debian 13 into a folder. It needs apt, but no privileges, and installs nothing."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .tools import CheckError, cached_folder, output_of

RELEASE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"

# The machine's own settings still apply, such as its proxy. Its hooks must not, since they act on the system.
_SETTINGS = """
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Architectures;
#clear APT::Default-Release;
APT::Architecture "{architecture}";
APT::Architectures {{ "{architecture}"; }};
APT::Install-Recommends "false";
Acquire::Languages "none";
Acquire::GzipIndexes "false";
Acquire::Retries "3";
Debug::NoLocking "true";
Dir::Cache "{state}";
Dir::Cache::pkgcache "pkgcache.bin";
Dir::State "{state}";
Dir::State::status "{state}/status";
Dir::Etc::SourceList "{state}/sources.list";
Dir::Etc::SourceParts "{state}/empty";
Dir::Etc::PreferencesParts "{state}/empty";
"""


def mirror():
    """Returns the address of the Debian mirror that this machine uses."""
    if address := os.environ.get("ACLFLOW_DEBIAN_MIRROR"):
        return address
    listed = output_of(["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"])
    for address in listed.split():
        if address.endswith("/debian/"):
            return address
    raise CheckError("apt's sources name no Debian mirror; set ACLFLOW_DEBIAN_MIRROR to the address of one")


def _download(state, architecture, packages):
    for name in ("lists/partial", "archives/partial", "empty"):
        (state / name).mkdir(parents=True)
    (state / "status").touch()
    (state / "sources.list").write_text(
        f"deb [signed-by={_KEYRING} target=Packages] {mirror()} {RELEASE} main\n"
    )
    (state / "apt.conf").write_text(_SETTINGS.format(architecture=architecture, state=state))
    apt = ["apt-get", "-qq", "--config-file", state / "apt.conf"]
    output_of([*apt, "update", "--error-on=any"])
    output_of([*apt, "install", "--download-only", *packages])
    return sorted((state / "archives").glob("*.deb"))


def _make_links_relative(root):
    """An absolute link would lead to this machine's own files."""
    for folder, folders, files in os.walk(root):
        for link in (Path(folder, name) for name in folders + files):
            if link.is_symlink() and (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(os.path.relpath(root / target.relative_to("/"), folder))


def unpacked(architecture, packages):
    """Returns a folder that holds `packages` and all that they depend on. No package's scripts are run."""

    def fill(root):
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / name).mkdir(parents=True)
            (root / name).symlink_to(f"usr/{name}")
        with tempfile.TemporaryDirectory() as state, ThreadPoolExecutor(os.cpu_count()) as pool:
            files = _download(Path(state), architecture, packages)
            list(pool.map(lambda file: output_of(["dpkg-deb", "--extract", file, root]), files))
        _make_links_relative(root)
        (root / "versions").write_text("".join(f"{file.name}\n" for file in files))

    return cached_folder(f"{RELEASE}-{architecture}", sorted(packages), fill)


def version(root, package):
    """Returns the upstream version of a package in a folder that `unpacked` made."""
    versions = dict(line.split("_")[:2] for line in (root / "versions").read_text().split())
    return versions[package].rpartition("%3a")[2].partition("-")[0].partition("+")[0]


def native_command(root, program):
    """Returns the command that runs a program of an amd64 folder with that folder's libraries."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    return [str(libraries / "ld-linux-x86-64.so.2"), "--library-path", str(libraries), str(root / program)]
