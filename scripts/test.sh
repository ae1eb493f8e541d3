#!/usr/bin/env bash
# Runs the tests from the project's root, on a GPU if there is one. Arguments go to pytest.
# PYTHON names the interpreter to use.
set -eu
exec "${PYTHON:-python3}" "$(dirname "${BASH_SOURCE[0]}")/bootstrap.py" test "$@"
