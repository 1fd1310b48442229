"""The CUDA kernel that copies many planes of pictures in one launch, and may turn each on the way.

It is in PTX, which the driver compiles by itself, so it needs no toolkit.
"""

from __future__ import annotations

import struct

MOST_PLANES = 80  # A kernel's arguments are limited to 4 KiB.
GROUP, THREAD_BYTES = 256, 16
# A plane of the kernel's table: `target, source, down, across, row_bytes, rows, shift`. The target is dense, and its
# pixels have `1 << shift` bytes. In the source, the pixel (y, x) is at `source + y * down + x * across`.
PLANE = struct.Struct("4q3i4x")
TABLE_BYTES = MOST_PLANES * PLANE.size
ENTRY = b"copy_planes"

# The grid has a row of groups for each plane. A thread copies 16 bytes of one row, in one load if it can.
SOURCE = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry {ENTRY.decode()}(.param .align 8 .b8 table[{TABLE_BYTES}])
{{
    .reg .s64 plane, target, source, down, across, wide, from;
    .reg .u32 row_bytes, rows, shift, item, per_row, x, y, end, pixel, a, b, c, d;
    .reg .pred test;
    mov.u32 a, %ctaid.y;
    mov.u64 plane, table;
    mad.wide.u32 plane, a, {PLANE.size}, plane;
    ld.param.s64 target, [plane];
    ld.param.s64 source, [plane+8];
    ld.param.s64 down, [plane+16];
    ld.param.s64 across, [plane+24];
    ld.param.u32 row_bytes, [plane+32];
    ld.param.u32 rows, [plane+36];
    ld.param.u32 shift, [plane+40];

    mov.u32 a, %ctaid.x;
    mov.u32 b, %tid.x;
    mad.lo.u32 item, a, {GROUP}, b;
    add.u32 per_row, row_bytes, 15;
    shr.u32 per_row, per_row, 4;
    div.u32 y, item, per_row;
    setp.ge.u32 test, y, rows;
    @test ret;
    rem.u32 x, item, per_row;
    shl.b32 x, x, 4;
    cvt.s64.u32 wide, y;
    mad.lo.s64 source, wide, down, source;
    mad.wide.u32 target, y, row_bytes, target;
    cvt.s64.u32 wide, x;
    add.s64 target, target, wide;
    add.u32 end, x, 16;

    // One load will do if the pixels are adjacent, all 16 bytes are in the row, and both ends are aligned.
    cvt.u32.s64 a, across;
    shl.b32 b, 1, shift;
    setp.ne.u32 test, a, b;
    setp.gt.or.u32 test, end, row_bytes, test;
    or.b64 from, source, target;
    and.b64 from, from, 15;
    setp.ne.or.s64 test, from, 0, test;
    min.u32 end, end, row_bytes;
    @test bra BYTE;
    add.s64 from, source, wide;
    ld.global.v4.u32 {{a, b, c, d}}, [from];
    st.global.v4.u32 [target], {{a, b, c, d}};
    ret;

BYTE:
    shr.u32 pixel, x, shift;
    shl.b32 a, pixel, shift;
    sub.u32 a, x, a;
    cvt.s64.u32 wide, pixel;
    mad.lo.s64 from, wide, across, source;
    cvt.s64.u32 wide, a;
    add.s64 from, from, wide;
    ld.global.u8 b, [from];
    st.global.u8 [target], b;
    add.s64 target, target, 1;
    add.u32 x, x, 1;
    setp.lt.u32 test, x, end;
    @test bra BYTE;
    ret;
}}
""".encode()
