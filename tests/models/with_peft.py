"""PEFT, which is among the packages of scripts/with-references."""

import importlib

from conftest import references

references()
peft = importlib.import_module("peft")
