"""Makes torch look, to benchsuite only, as if it had renamed some names. Deleting them would break torch itself."""

import ast
import re
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class _Renamer(ast.NodeTransformer):
    def __init__(self, words):
        self.words = words

    def new(self, word):
        return f"{word}_gone" if word in self.words else word

    def visit_Call(self, node):
        return node if getattr(node.func, "id", None) == "patch_of" else self.generic_visit(node)

    def visit_Attribute(self, node):
        node.attr = self.new(node.attr)
        return self.generic_visit(node)

    def visit_alias(self, node):
        node.name = self.new(node.name)
        return node

    def visit_Constant(self, node):
        node.value = self.new(node.value)
        return node


def hide(*names):
    """Call this before the profiler is imported. The table misses the names, and any use of a private one fails."""
    last_parts = (re.split("[.:]", name.partition("@")[0])[-1] for name in names)
    # Renaming a word such as `step` would also break other uses of it.
    words = {word for word in last_parts if re.match("_[a-zA-Z]|[A-Z]", word)}

    class Loader(SourceFileLoader):
        def get_code(self, module):
            source = self.get_source(module)
            if module.endswith(".table") or not any(word in source for word in words):
                return super().get_code(module)
            return compile(_Renamer(words).visit(ast.parse(source)), self.path, "exec")

        def exec_module(self, module):
            super().exec_module(module)
            if module.__name__.endswith(".table"):
                is_missing = module._is_missing
                module._is_missing = lambda name: name in names or is_missing(name)

    class Finder:
        @staticmethod
        def find_spec(module, path=None, target=None):
            if not module.startswith("benchsuite.profiler.capture."):
                return None
            spec = PathFinder.find_spec(module, path)
            spec.loader = Loader(module, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder)
