"""A true OpenGL ES context with no surface, made through EGL. moderngl's own contexts are desktop GL."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_uint, c_void_p
from typing import Any

from ...graph.errors import DeviceError

_NONE, _SURFACE_TYPE, _RENDERABLE_TYPE, _OPENGL_ES3_BIT = 0x3038, 0x3033, 0x3040, 0x40
_OPENGL_ES_API, _MAJOR_VERSION, _MINOR_VERSION, _PLATFORM_DEVICE = 0x30A0, 0x3098, 0x30FB, 0x313F
_MAX_DEVICES = 32


def _attributes(*pairs: int) -> Any:
    return (c_int * (len(pairs) + 1))(*pairs, _NONE)


class Egl:
    """Also the loader that moderngl asks for its functions."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libEGL.so.1")
        self._library.eglGetProcAddress.restype = c_void_p
        self._library.eglGetDisplay.restype = self._library.eglCreateContext.restype = c_void_p

    def load_opengl_function(self, name: str) -> int:
        return self._library.eglGetProcAddress(c_char_p(name.encode())) or 0

    def __enter__(self) -> None:
        """moderngl enters its loader; the context is always current on its thread."""

    def __exit__(self, *_: object) -> None:
        return None

    def displays(self) -> list[c_void_p]:
        """One for each device, or the default display where the driver cannot list devices."""
        query, display_of = map(self.load_opengl_function, ("eglQueryDevicesEXT", "eglGetPlatformDisplayEXT"))
        devices, count = (c_void_p * _MAX_DEVICES)(), c_int(0)
        if query and display_of:
            ctypes.CFUNCTYPE(c_uint, c_int, c_void_p, c_void_p)(query)(
                _MAX_DEVICES, devices, ctypes.byref(count)
            )
        if count.value == 0:
            return [c_void_p(display)] if (display := self._library.eglGetDisplay(None)) else []
        get = ctypes.CFUNCTYPE(c_void_p, c_uint, c_void_p, c_void_p)(display_of)
        return [c_void_p(get(_PLATFORM_DEVICE, device, None)) for device in devices[: count.value]]

    def make_current(self, display: c_void_p) -> None:
        """Give this thread an ES 3.1 context, for the rest of the process."""
        egl, config, count = self._library, c_void_p(), c_int(0)
        self._check("eglInitialize", egl.eglInitialize(display, None, None))
        self._check("eglBindAPI", egl.eglBindAPI(_OPENGL_ES_API))
        wanted = _attributes(_SURFACE_TYPE, 0, _RENDERABLE_TYPE, _OPENGL_ES3_BIT)
        egl.eglChooseConfig(display, wanted, ctypes.byref(config), 1, ctypes.byref(count))
        context = egl.eglCreateContext(
            display, config, None, _attributes(_MAJOR_VERSION, 3, _MINOR_VERSION, 1)
        )
        self._check("eglCreateContext", context)
        self._check("eglMakeCurrent", egl.eglMakeCurrent(display, None, None, c_void_p(context)))

    def _check(self, call: str, succeeded: object) -> None:
        if not succeeded:
            raise DeviceError(
                f"no OpenGL ES 3.1 context: {call} failed with {self._library.eglGetError():#x}"
            )
