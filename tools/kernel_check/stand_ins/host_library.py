"""Build a shared library for this machine from LLVM IR. vLLM brings llvmlite, through numba."""

import subprocess
import sys
from pathlib import Path

from llvmlite import binding as llvm

source, library = map(Path, sys.argv[1:])
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
machine = llvm.Target.from_default_triple().create_target_machine(reloc="pic")
code = library.with_suffix(".host.o")
code.write_bytes(machine.emit_object(llvm.parse_assembly(source.read_text())))
subprocess.run(["c++", "-shared", "-fuse-ld=bfd", code, "-o", library], check=True)
