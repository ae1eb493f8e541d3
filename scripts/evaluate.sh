#!/usr/bin/env bash
# Tests the operators, times them beside vLLM, and plots the results. See --help.
# PYTHON names the interpreter to use.
set -eu
exec "${PYTHON:-python3}" "$(dirname "${BASH_SOURCE[0]}")/bootstrap.py" evaluate "$@"
