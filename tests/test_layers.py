"""Imports point one way, and form no cycle."""

import ast
from graphlib import TopologicalSorter

from tests.support.paths import ROOT

# A layer may import only itself and those before it.
LAYERS = """errors defaults cache_directory progress console backend transfers arrays random
cosmology catalog simulation tiling sky density halos model galaxies lensing stats training
correction photometry io report stages pipeline demo doctor cli __main__""".split()


def list_modules(*packages):
    """Return the path of each module of `packages`, by its dotted name."""
    paths = (path for package in packages for path in (ROOT / package).rglob("*.py"))
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }


MODULES = list_modules("addgals_gpu", "cpu_fallback", "gpukernels", "tests")


def find_imports(module):
    """Return the project's modules that `module` imports, also inside functions."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if name in MODULES else node.module for name in submodules}
    return names & MODULES.keys() - {module}


IMPORTS = {module: find_imports(module) for module in MODULES}


def find_edges(*prefixes):
    """Return the pairs of an importing module whose name starts with a prefix, and its import."""
    edges = [(m, name) for m, names in IMPORTS.items() if m.startswith(prefixes) for name in names]
    assert edges
    return edges


def get_layer_index(module):
    return LAYERS.index(module.split(".")[1]) if module.startswith("addgals_gpu.") else -1


def test_layers_import_only_lower_layers():
    edges = find_edges("addgals_gpu.")
    assert [edge for edge in edges if get_layer_index(edge[1]) > get_layer_index(edge[0])] == []


def test_imports_form_no_cycle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_kernels_do_not_import_the_main_package():
    edges = find_edges("cpu_fallback", "gpukernels")
    assert [edge for edge in edges if edge[1].startswith("addgals_gpu")] == []


def test_no_test_module_is_imported():
    assert [edge for edge in find_edges("tests") if ".test_" in edge[1]] == []
