"""The folders of `aclflow.nodes` stay independent of each other's private modules, and hide no node."""

import inspect
import pkgutil

import grimp

from aclflow import nodes as n


def test_no_folder_has_the_name_of_a_node():
    """Importing a folder sets an attribute of the package, which would replace a node of the same name."""
    folders = {each.name for each in pkgutil.iter_modules(n.__path__)}
    assert folders & set(n.__all__) == {"build", "nn"}
    modules = {each.name for each in pkgutil.iter_modules(n.build.__path__)}
    assert modules & set(n.build.__all__) == {"checks"}
    assert inspect.ismodule(n.build.checks)


def test_a_private_module_is_imported_only_from_its_own_folder():
    imports = grimp.build_graph("aclflow", cache_dir=None)
    private = [name for name in imports.find_descendants("aclflow.nodes") if "._" in name]
    assert private
    strangers = [
        (importer, name)
        for name in private
        for importer in imports.find_modules_that_directly_import(name)
        if not f"{importer}.".startswith(name.partition("._")[0] + ".")
    ]
    assert strangers == []
