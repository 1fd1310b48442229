// The open camera is kept in the address, so that a reload, Back and a bookmark all return to it.

export const openCamera = () => new URLSearchParams(location.hash.slice(1)).get("camera");
export const addressOf = (camera) => (camera === null ? "#" : `#${new URLSearchParams({ camera })}`);

// A token has become a cookie by now, and should not stay in the address bar.
history.replaceState(null, "", location.pathname + location.hash);
