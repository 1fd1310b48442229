"""Makes Linux look like Windows or macOS to aclflow, in each Python process that has this folder on its path.

aclflow's modules import copies of the standard ones, which lack the names that the other system lacks. Libraries keep
the real ones, since their own code for that system cannot run here. Some of its documented refusals are imitated
too. This finds calls that are known to fail there, and does not show that anything works there.
"""

import builtins
import ctypes
import errno
import fcntl
import importlib
import json
import os
import selectors
import signal
import socket
import stat
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from sys import _getframe
from types import ModuleType, SimpleNamespace

SYSTEM, ABSENT_MODULES, ABSENT_NAMES = json.loads(Path(os.environ["OTHER_SYSTEM"]).read_text())
real_import = builtins.__import__


def is_aclflow(variables):
    return getattr((variables or {}).get("__spec__"), "name", "").partition(".")[0] == "aclflow"


class Copy(ModuleType):
    def __getattr__(self, name):
        if name in ABSENT_NAMES.get(self.__name__, ()):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r} on {SYSTEM}")
        return getattr(importlib.import_module(self.__name__), name)

    def __reduce__(self):
        return copy_of, (self.__name__,)


COPIES = {name: Copy(name) for name in ABSENT_NAMES}


def copy_of(name):
    return COPIES.setdefault(name, Copy(name))


def imported(name, globals=None, locals=None, fromlist=(), level=0):
    if not level and is_aclflow(globals):
        if name in ABSENT_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r} on {SYSTEM}")
        if name in COPIES:
            return COPIES[name]
    return real_import(name, globals, locals, fromlist, level)


def refuse(method, condition, code):
    """Makes a method of `Path` fail for aclflow if any of its paths meets the condition."""
    real = getattr(Path, method)

    def checked(*arguments, **keywords):
        if is_aclflow(_getframe(1).f_globals) and any(condition(a) for a in arguments if isinstance(a, Path)):
            raise OSError(code, f"{SYSTEM} refuses {method}", str(arguments[0]))
        return real(*arguments, **keywords)

    setattr(Path, method, checked)


def is_open(path):
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.samefile(path):
                return True
    return False


def fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Windows syncs only a file that is open for writing")
    os.fsync(descriptor)


def locking(descriptor, change, count):
    assert os.lseek(descriptor, 0, os.SEEK_CUR) > os.fstat(descriptor).st_size, "it would keep readers out"
    try:
        fcntl.flock(descriptor, change)
    except BlockingIOError:
        raise PermissionError(errno.EACCES, "Permission denied") from None


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


class SocketSelector(selectors.SelectSelector):
    def register(self, descriptor, *arguments):
        assert stat.S_ISSOCK(os.fstat(descriptor).st_mode), "Windows selects only sockets"
        return super().register(descriptor, *arguments)


class WindowsPopen(subprocess.Popen):
    def __init__(self, *arguments, startupinfo=None, creationflags=0, start_new_session=False, **keywords):
        assert "pass_fds" not in keywords, "pass_fds not supported on Windows."
        handles = startupinfo.lpAttributeList["handle_list"] if startupinfo else []
        assert all(map(os.get_inheritable, handles))
        super().__init__(*arguments, pass_fds=handles, start_new_session=bool(creationflags), **keywords)


def run_on_windows(*arguments, creationflags=0, start_new_session=False, **keywords):
    return subprocess.run(*arguments, start_new_session=bool(creationflags), **keywords)


def windows_loader(kind):
    def load(name, **keywords):
        """A DLL gives its own functions, and not those of the libraries that it links to."""
        if name is None:
            raise TypeError("argument of type 'NoneType' is not iterable")
        if name.startswith("av") and name.endswith(".dll"):
            return kind(importlib.import_module("av.format").__file__, **keywords)
        if (
            Path(name).parent.name == "pyopencl"
        ):  # That lookup goes by the module's suffix, and has its own test.
            return kind(name, **keywords)
        if Path(name).is_absolute():
            return kind("libm.so.6")
        raise FileNotFoundError(f"Could not find module {name!r}")

    return load


def ticking(clock):
    return lambda: clock() // (1 / 64) / 64


def set_names(module, **names):
    vars(copy_of(module)).update(names)


set_names("sys", platform=SYSTEM)
for reading in "open", "read_text", "read_bytes", "glob":
    refuse(reading, lambda path: path.is_relative_to("/proc") or path.is_relative_to("/sys"), errno.ENOENT)
if SYSTEM == "darwin":
    set_names("socket", SO_ACCEPTCONN=0x7FFF)  # The name is there, but no socket has the option.
else:
    for moving in "replace", "rename", "unlink":
        refuse(moving, is_open, errno.EACCES)
    set_names("os", name="nt", fsync=fsync)
    set_names("msvcrt", locking=locking, LK_NBLCK=fcntl.LOCK_EX | fcntl.LOCK_NB, LK_UNLCK=fcntl.LOCK_UN)
    set_names("signal", SIGBREAK=signal.SIGQUIT)
    set_names("socket", socketpair=tcp_pair)
    set_names("selectors", SelectSelector=SocketSelector)
    set_names("subprocess", Popen=WindowsPopen, run=run_on_windows, STARTUPINFO=SimpleNamespace)
    set_names("subprocess", CREATE_NEW_PROCESS_GROUP=0x200)
    set_names("ctypes", CDLL=windows_loader(ctypes.CDLL), PyDLL=windows_loader(ctypes.PyDLL))
    set_names("ctypes", WinError=lambda code: OSError(code, os.strerror(code)))
    # Before Python 3.13, these clocks move 64 times a second.
    set_names("time", **{name: ticking(getattr(time, name)) for name in ("time", "monotonic", "thread_time")})
builtins.__import__ = imported
