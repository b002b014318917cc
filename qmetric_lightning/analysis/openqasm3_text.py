"""Reads OpenQASM 3 as Qiskit does, but with the parser's fast mode and with errors that help."""

import re
from typing import Any

import openqasm3
from antlr4 import BailErrorStrategy, CommonTokenStream, InputStream
from antlr4.atn.PredictionMode import PredictionMode
from antlr4.error.ErrorListener import ErrorListener
from antlr4.error.Errors import ParseCancellationException
from openqasm3.parser import QASMNodeVisitor, qasm3Lexer, qasm3Parser
from qiskit import QuantumCircuit
from qiskit_qasm3_import import ConversionError, convert

_VERSIONS = (None, (3,), (3, 0), (3, 1))
# The importer has one kind of error, and only its words tell a limit of its own from a mistake.
_LIMIT = re.compile(
    "supported|unhandled|can only handle|cannot be resolved|in Qiskit|required a constant"
)


class MissingFeatureError(ValueError):
    """The text is OpenQASM 3, but holds something that Qiskit cannot import."""


def read_openqasm3(text: str) -> QuantumCircuit:
    """The circuit. A fault raises an error of any kind, whose message gives its line."""
    if (version := openqasm3.parser.parse_version(text)) not in _VERSIONS:
        raise ValueError(f"version {'.'.join(map(str, version))} is unknown")
    try:
        return convert(_syntax_tree(text))
    except ConversionError as error:
        cause = re.sub(r"^(\d+),\d+:", r"line \1:", error.message).rstrip(".")
        if not _LIMIT.search(cause):
            raise ValueError(cause) from error
        raise MissingFeatureError(
            f"its syntax is valid OpenQASM 3, but Qiskit's importer lacks a feature that it uses "
            f"({cause}). Save the circuit as QPY, with qiskit.qpy.dump"
        ) from error


def _syntax_tree(text: str) -> Any:
    lexer = qasm3Lexer(InputStream(text))
    lexer.removeErrorListeners()
    lexer.addErrorListener(_RefuseCharacter())
    tokens = CommonTokenStream(lexer)
    # ANTLR's SLL mode is many times faster, and gives the same tree wherever it gives one.
    try:
        return QASMNodeVisitor().visitProgram(_parser(tokens, PredictionMode.SLL).program())
    except ParseCancellationException as error:
        (fault,) = error.args
    if _is_false_alarm(fault, tokens):
        return openqasm3.parse(text)
    token = fault.offendingToken
    raise ValueError(f"line {token.line}: unexpected {token.text[:40]!r}")


def _is_false_alarm(fault: Any, tokens: CommonTokenStream) -> bool:
    """Whether the full mode accepts the one statement at which the fast mode gave up."""
    statement = fault.ctx
    while statement is not None and not isinstance(statement, qasm3Parser.StatementContext):
        if isinstance(statement, qasm3Parser.ScopeContext):
            return False  # between a block's statements, where nothing is left to decide
        statement = statement.parentCtx
    if statement is None:
        return False
    tokens.seek(statement.start.tokenIndex)
    try:
        _parser(tokens, PredictionMode.LL).statement()
    except ParseCancellationException:
        return False
    return True


def _parser(tokens: CommonTokenStream, mode: PredictionMode) -> Any:
    parser = qasm3Parser(tokens)
    parser.removeErrorListeners()
    # ANTLR's Python runtime has no setters for these two.
    parser._errHandler, parser._interp.predictionMode = BailErrorStrategy(), mode
    return parser


class _RefuseCharacter(ErrorListener):
    def syntaxError(self, lexer: Any, _: Any, line: int, column: int, text: str, e: Any) -> None:
        raise ValueError(f"line {line}: {text[:80]}")
