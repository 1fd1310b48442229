"""Image files. `formats` recognises them, and each format's module decodes it with a library made for it."""
