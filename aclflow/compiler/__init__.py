"""From nodes to device source: placing, fusing, planning memory and rendering."""
