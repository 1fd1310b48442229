"""A true OpenGL ES context with no surface, made through EGL. moderngl's own contexts are desktop GL."""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_uint, c_void_p
from typing import Any

from ...graph.errors import DeviceError

_NONE, _SURFACE_TYPE, _RENDERABLE_TYPE, _OPENGL_ES3_BIT = 0x3038, 0x3033, 0x3040, 0x40
_OPENGL_ES_API, _MAJOR_VERSION, _MINOR_VERSION, _PLATFORM_DEVICE = 0x30A0, 0x3098, 0x30FB, 0x313F
_EXTENSIONS, _PLATFORM_SURFACELESS, _PBUFFER_BIT, _HEIGHT, _WIDTH = 0x3055, 0x31DD, 0x1, 0x3056, 0x3057
_RESET_NOTIFICATION, _LOSE_CONTEXT_ON_RESET = 0x3138, 0x31BF
_MAX_DEVICES = 32


def _attributes(*pairs: int) -> Any:
    return (c_int * (len(pairs) + 1))(*pairs, _NONE)


class Egl:
    """The EGL library. It is also the loader that moderngl asks for its functions."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libEGL.so.1")
        self._library.eglGetProcAddress.restype = c_void_p
        self._library.eglQueryString.restype = c_char_p
        self._library.eglGetCurrentDisplay.restype = self._library.eglGetCurrentContext.restype = c_void_p
        self._library.eglCreatePbufferSurface.restype = c_void_p
        self._library.eglGetDisplay.restype = self._library.eglCreateContext.restype = c_void_p

    def load_opengl_function(self, name: str) -> int:
        return self._library.eglGetProcAddress(c_char_p(name.encode())) or 0

    def __enter__(self) -> None:
        """Does nothing. moderngl enters its loader, but the context is always current on its thread."""

    def __exit__(self, *_: object) -> None:
        return None

    def _extensions(self, display: c_void_p | None) -> set[str]:
        """Returns the extensions on offer. A function's address proves nothing, as EGL may give one for any name."""
        return set((self._library.eglQueryString(display, _EXTENSIONS) or b"").decode().split())

    def displays(self) -> list[c_void_p]:
        """Returns a display for each device or, if those cannot be listed, the surfaceless or the default one."""
        offered = self._extensions(None)
        display_of = ctypes.CFUNCTYPE(c_void_p, c_uint, c_void_p, c_void_p)(
            self.load_opengl_function("eglGetPlatformDisplayEXT")
        )
        devices, count = (c_void_p * _MAX_DEVICES)(), c_int(0)
        if (
            offered & {"EGL_EXT_device_base", "EGL_EXT_device_enumeration"}
            and "EGL_EXT_platform_device" in offered
        ):
            query = self.load_opengl_function("eglQueryDevicesEXT")
            ctypes.CFUNCTYPE(c_uint, c_int, c_void_p, c_void_p)(query)(
                _MAX_DEVICES, devices, ctypes.byref(count)
            )
        if count.value:
            return [c_void_p(display_of(_PLATFORM_DEVICE, device, None)) for device in devices[: count.value]]
        if "EGL_MESA_platform_surfaceless" in offered:
            return [c_void_p(display_of(_PLATFORM_SURFACELESS, None, None))]
        return [c_void_p(display)] if (display := self._library.eglGetDisplay(None)) else []

    def make_current(self, display: c_void_p, shared: c_void_p | None = None) -> None:
        """Gives this thread an ES 3.1 context for the rest of the process, with the objects of `shared`, if any."""
        egl, config, count = self._library, c_void_p(), c_int(0)
        self._check("eglInitialize", egl.eglInitialize(display, None, None))
        self._check("eglBindAPI", egl.eglBindAPI(_OPENGL_ES_API))
        offered = self._extensions(display)
        needs_surface = "EGL_KHR_surfaceless_context" not in offered
        wanted = _attributes(_SURFACE_TYPE, _PBUFFER_BIT * needs_surface, _RENDERABLE_TYPE, _OPENGL_ES3_BIT)
        egl.eglChooseConfig(display, wanted, ctypes.byref(config), 1, ctypes.byref(count))
        version, context, surface = (_MAJOR_VERSION, 3, _MINOR_VERSION, 1), None, c_void_p()
        if "EGL_EXT_create_context_robustness" in offered:  # otherwise a reset of the GPU goes unreported
            watchful = _attributes(*version, _RESET_NOTIFICATION, _LOSE_CONTEXT_ON_RESET)
            context = egl.eglCreateContext(display, config, shared, watchful)
        context = context or egl.eglCreateContext(display, config, shared, _attributes(*version))
        self._check("eglCreateContext", context)
        if needs_surface:
            surface = c_void_p(
                egl.eglCreatePbufferSurface(display, config, _attributes(_WIDTH, 1, _HEIGHT, 1))
            )
        self._check("eglMakeCurrent", egl.eglMakeCurrent(display, surface, surface, c_void_p(context)))

    def current(self) -> tuple[c_void_p, c_void_p]:
        """Returns this thread's display and context."""
        return c_void_p(self._library.eglGetCurrentDisplay()), c_void_p(self._library.eglGetCurrentContext())

    def _check(self, call: str, succeeded: object) -> None:
        if not succeeded:
            raise DeviceError(
                f"no OpenGL ES 3.1 context: {call} failed with {self._library.eglGetError():#x}"
            )
