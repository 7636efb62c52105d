"""xDSL's parser, extended to note where each op is, and to tell unknown dialects from typos."""

from __future__ import annotations

import re
from typing import Any, NoReturn

from xdsl.context import Context
from xdsl.dialects.builtin import (
    ModuleOp,
    UnregisteredAttr,
    UnregisteredOp,
)
from xdsl.ir import Operation
from xdsl.parser import ParserState
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.lexer import Input, Span, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind

from nnopt.dialects.diagnostics import POSITIONS, Diagnostic, DiagnosticError, Position
from nnopt.dialects.text.builtin_syntax import BuiltinParser
from nnopt.dialects.text.document import Document
from nnopt.dialects.text.gpu_syntax import GPU_SYNTAX
from nnopt.support import plugins


class _Lexer(MLIRLexer):
    """xDSL takes a string with escaped non-ASCII bytes for binary data. Ours are names."""

    def lex(self) -> MLIRToken:
        token = super().lex()
        if token.kind != MLIRTokenKind.BYTES_LIT:
            return token
        return Token(MLIRTokenKind.STRING_LIT, token.span)


class TextParser(BuiltinParser):
    def __init__(self, context: Context, document: Document, unregistered: bool = False) -> None:
        super().__init__(context, document)
        self._unregistered = unregistered
        self._last_seen = 0, document.first_line
        self._op_names: list[Span[str]] = []
        """The names of the ops that are being parsed, outermost first."""
        self._positions: list[Position] = []

    def module(self) -> ModuleOp:
        """Parse the whole document. One with no ops gives an empty module."""
        try:
            self._parser_state = ParserState(_Lexer(Input(self.document.text, self.document.name)))
            if self._current_token.kind == MLIRTokenKind.EOF:
                return ModuleOp([])
            return self.parse_module()
        except ParseError as error:
            offset, message, cause = error.span.start, error.msg, error
        except (DiagnosticException, ValueError, OverflowError, RecursionError) as error:
            offset, message = self.pos, str(error).partition("\n")[0]
            cause = error  # type: ignore[assignment]
        raise DiagnosticError(Diagnostic("error", message, self.position(offset))) from cause

    # Positions

    def position(self, offset: int) -> Position:
        """Lines are counted from the last position, so that parsing takes linear time."""
        text, (known, line) = self.document.text, self._last_seen
        line += text.count("\n", known, offset) - text.count("\n", offset, known)
        self._last_seen = offset, line
        return Position(self.document.name, line, offset - text.rfind("\n", 0, offset))

    def raise_error(
        self, msg: str, at_position: Any = None, end_position: int | None = None
    ) -> NoReturn:
        """An op's error that shows only at the next line's first token belongs to the op's line."""
        if at_position is None and self._op_names:
            before = self.document.text[self._op_names[-1].start : self.pos]
            if gap := re.search(r"(?:[ \t]*(?://[^\n]*)?\n)+[ \t]*\Z", before[-4096:]):
                at_position = self.pos - len(gap[0])
        super().raise_error(msg, at_position, end_position)  # type: ignore[arg-type]

    # Ops

    def _parse_op_result_list(self) -> list[tuple[Span[str], int]]:
        results = super()._parse_op_result_list()
        self._op_names.append(self._current_token.span)
        self._positions.append(self.position(self.pos))
        return results

    def parse_operation(self) -> Operation:
        depth = len(self._op_names)
        try:
            op = super().parse_operation()
        except (ParseError, DiagnosticError, MemoryError, RecursionError):
            raise
        except Exception as error:  # Building the op has failed, perhaps in a plugin.
            is_refusal = isinstance(error, DiagnosticException | ValueError)
            message = str(error).partition("\n")[0] if is_refusal else plugins.explain(error)
            self.raise_error(message, self._op_names[-1] if self._op_names[depth:] else None)
        self._op_names.pop()
        POSITIONS[op] = self._positions.pop()
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        written = self._op_names[-1]
        is_generic = self.document.text[written.start] == '"'
        if not is_generic and name in GPU_SYNTAX:
            return GPU_SYNTAX[name]
        kind = self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack)
        if kind is not None:
            return kind
        if not self._allows_unregistered(name):
            self.raise_error(f"the op {self._unknown(name)}", written)
        if not is_generic:
            self.raise_error(
                f"the op {name} is not registered, so write it in generic form", written
            )
        return UnregisteredOp.with_name(name)

    # Unregistered dialects

    def _allows_unregistered(self, name: str) -> bool:
        return self._unregistered and not self._is_known_dialect(name)

    def _is_known_dialect(self, name: str) -> bool:
        return self.ctx.get_optional_dialect(name.partition(".")[0]) is not None

    def _unknown(self, name: str) -> str:
        other = "" if self._is_known_dialect(name) else ", or pass --allow-unregistered-dialect"
        return f"{name} is not registered; if a plugin defines it, load that with --plugin{other}"

    def _parse_dialect_type_or_attribute_body(
        self, attr_name: str, is_type: bool, is_opaque: bool, starting_opaque_pos: int | None
    ) -> Any:
        find = self.ctx.get_optional_type if is_type else self.ctx.get_optional_attr
        if find(attr_name) is None:
            if not self._allows_unregistered(attr_name):
                self.raise_error(
                    f"the {'type' if is_type else 'attribute'} {self._unknown(attr_name)}"
                )
            kind = UnregisteredAttr.with_name_and_type(attr_name, is_type)
            (self.ctx._loaded_types if is_type else self.ctx._loaded_attrs)[attr_name] = kind  # type: ignore[assignment]
        return super()._parse_dialect_type_or_attribute_body(
            attr_name, is_type, is_opaque, starting_opaque_pos
        )
