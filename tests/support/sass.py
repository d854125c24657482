"""Reads registers, spills and instruction counts out of GPU machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass

import triton


@dataclass(frozen=True)
class MachineCode:
    name: str
    registers: int
    stack_bytes: int
    """Above 0, the kernel spills or keeps an array in local memory."""
    opcodes: Counter

    @property
    def instructions(self):
        return self.opcodes.total() - self.opcodes["NOP"]

    def count(self, pattern):
        return sum(n for opcode, n in self.opcodes.items() if re.match(pattern, opcode))

    def warps_per_multiprocessor(self, threads):
        """The occupancy that registers allow, out of 64. They are handed out 256 at a time."""
        warps = min(4 * (16384 // (-(-self.registers // 8) * 256)), 64)
        return warps - warps % (threads // 32)


def disassemble(binary, architecture):
    """Every kernel for `architecture` in a cubin or a shared library, given as bytes."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()

        def dump(flag):
            command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
            if b".nv_fatbin" in binary:
                command += ["-arch", f"sm_{architecture}"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        usage, listing = dump("--dump-resource-usage"), dump("-sass")
    opcodes = {}
    for function in listing.split("Function : ")[1:]:
        found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", function)
        opcodes[function.split()[0]] = Counter(found)
    return [
        MachineCode(name, int(registers), int(stack), opcodes[name])
        for name, registers, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage)
    ]
