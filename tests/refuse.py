"""Runs a command with some system calls refused, as a container's filter does.

Usage: refuse.py CALL[,CALL...] COMMAND...
"""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE, SECCOMP = {"x86_64": (272, 317), "aarch64": (97, 277)}[platform.machine()]
NUMBERS = {"unshare": UNSHARE, "seccomp": SECCOMP, "landlock": 444}
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000

program = [(LOAD_NUMBER, 0, 0, 0)]
for name in sys.argv[1].split(","):
    program += [(JUMP_IF_EQUAL, 0, 1, NUMBERS[name]), (RETURN, 0, 0, FAIL | errno.EPERM)]
program.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
libc, word = ctypes.CDLL(None), ctypes.c_ulong
assert libc.prctl(38, word(1), word(0), word(0), word(0)) == 0
assert libc.prctl(22, word(2), struct.pack("HP", len(program), ctypes.addressof(code))) == 0
if os.geteuid() == 0:
    # With no capability left, root is an ordinary user that owns these files.
    assert libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)) == 0
os.execvp(sys.argv[2], sys.argv[2:])
