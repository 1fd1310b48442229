"""The file that describes a site: its cameras, its pipeline and its outputs."""
