"""Python reads the shared headers as the C++ compiler does, or refuses them."""

import ctypes
import enum
import os
import re
import shlex

import pytest
from support.commands import run

from allreduce.devices import layout

COMPILER = shlex.split(os.environ.get("CXX", "c++"))


def is_struct(ctype):
    return isinstance(ctype, type) and issubclass(ctype, ctypes.Structure | ctypes.Union)


def claims_about_field(struct, name, ctype):
    field = f"{struct.__name__}::{name}"
    yield f"offsetof({struct.__name__}, {name}) == {getattr(struct, name).offset}"
    yield f"sizeof({field}) == {ctypes.sizeof(ctype)}"
    axis = 0
    while issubclass(ctype, ctypes.Array):
        yield f"std::extent_v<decltype({field}), {axis}> == {ctype._length_}"
        ctype, axis = ctype._type_, axis + 1
    element = f"std::remove_all_extents_t<decltype({field})>"
    if is_struct(ctype):
        yield f"std::is_same_v<{element}, {ctype.__name__}>"
    else:
        yield f"std::is_signed_v<{element}> == {int(ctype(-1).value < 0)}"
        yield f"std::is_floating_point_v<{element}> == {int(isinstance(ctype().value, float))}"


def checks_of(parsed):
    """Yield C++ that compiles only if all is as Python has it."""
    for number, (name, value) in enumerate(parsed.items()):
        if isinstance(value, int):
            claims = [f"{name} == {value}"]
        elif issubclass(value, enum.Enum):
            claims = [f"int({name}::{member.name}) == {member.value}" for member in value]
            cases = "".join(f"case {name}::{member.name}: " for member in value)
            yield f"void has_no_more_{number}({name} x) {{ switch (x) {{ {cases}break; }} }}"
        else:
            claims = [f"sizeof({name}) == {ctypes.sizeof(value)}"]
            claims += [f"alignof({name}) == {ctypes.alignment(value)}"]
            claims += [each for item in value._fields_ for each in claims_about_field(value, *item)]
            # A field that was dropped might hide in the padding.
            names = ", ".join(f"field_{field}" for field, _ in value._fields_)
            if issubclass(value, ctypes.Structure):
                yield f"void has_no_more_{number}({name} x) {{ auto [{names}] = x; }}"
        yield from (f"static_assert({claim});" for claim in claims)


def compile_checks(folder, header, parsed, **macros):
    lines = [f"#include <{each}>" for each in ("cstddef", "type_traits", header)]
    namespace = "allreduce::ops" if macros else "allreduce"
    lines += [f"namespace {namespace} {{", *checks_of(parsed), "}"]
    (folder / "checks.cpp").write_text("\n".join(lines))
    flags = ["-std=c++17", "-fsyntax-only", "-Werror=switch", f"-I{layout.SOURCES}"]
    flags += [f"-D{name}={value}" for name, value in macros.items()]
    return run([*COMPILER, *flags, "checks.cpp"], folder)


@pytest.mark.parametrize(
    ("header", "macros"),
    [
        ("layout.h", {}),
        ("ops/parameters.h", {"ALLREDUCE_OPERANDS": 1, "ALLREDUCE_AXES": 1}),
        ("ops/parameters.h", {"ALLREDUCE_OPERANDS": 7, "ALLREDUCE_AXES": 3}),
    ],
)
def test_the_compiler_agrees(tmp_path, header, macros):
    parsed = layout.op_layout(*macros.values()) if macros else layout._LAYOUT
    text = (layout.SOURCES / header).read_text()
    assert list(parsed) == re.findall(r"(?m)^(?:struct|union|enum class|constexpr int) (\w+)", text)
    outcome = compile_checks(tmp_path, header, parsed, **macros)
    assert outcome.returncode == 0, outcome.stderr


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def parse_code(code):
        opening = "#pragma once\nnamespace allreduce {\nusing u8 = unsigned char;\n"
        opening += "using u32 = unsigned int;\nusing u64 = unsigned long long;\n"
        (tmp_path / "own.h").write_text(f"{opening}{code}\n}}  // namespace allreduce\n")
        return layout._parse("own.h")

    monkeypatch.setattr(layout, "SOURCES", tmp_path)
    return parse_code


def test_the_comparison_finds_a_field_that_is_missing_from_the_padding(tmp_path, parse):
    short = parse("struct S { u64 a; u32 b; };")
    whole = parse("struct S { u64 a; u32 b; u32 c; };")
    assert compile_checks(tmp_path, "own.h", whole).returncode == 0
    assert compile_checks(tmp_path, "own.h", short).returncode != 0


def test_comments_are_not_code(parse):
    parsed = parse('//\nstruct S {  // u32 a, b; };\n  u32 c;  // /* \\ " {\n  // u32 d;\n};')
    assert parsed["S"]._fields_ == [("c", ctypes.c_uint32)]


@pytest.mark.parametrize(
    "field",
    [
        "u32 a, b;",
        "u32 d = 0;",
        "u32 d{0};",
        "u32 a : 3;",
        "/* u32 a; */ u32 b;",
        "// It goes on \\\n u32 a;",
        "alignas(64) u32 a;",
        "static u32 a;",
        "unsigned long a;",
        "bool a;",
        "u32& a;",
        "u32 a[2 * 3];",
        "u32 a[010];",
        "u32 a[kUnknown];",
        "u32 a[];",
        "u32 size();",
        "union { u32 a; u64 b; };",
        "struct Inner { u32 a; };",
        "#if 0\n u32 a;\n#endif\n u32 b;",
    ],
)
def test_a_field_that_is_not_understood(parse, field):
    with pytest.raises(ValueError, match=r"csrc/own\.h: Python cannot read") as caught:
        parse(f"struct S {{\n  u32 first;\n  {field}\n  u32 last;\n}};")
    assert " ".join(field.partition(";")[0].split()) in str(caught.value)


@pytest.mark.parametrize(
    "code",
    [
        "enum class E : u8 { a = 1, b };",
        "enum class E : u8 { a, /* b, */ c };",
        "enum class E : u128 { a };",
        "enum class E { a };",
        "enum E : u8 { a };",
        "constexpr int kA = 1 << 4;",
        "constexpr int kA = 010;",
        "constexpr int kA = 0x10;",
        "constexpr int kA = 4294967296;",
        "constexpr int kA = 1, kB = 2;",
        "constexpr u64 kA = 1;",
        "struct S {};",
        "struct S : Base { u32 a; };",
        "struct alignas(64) S { u32 a; };",
        "struct S { u32 a; } __attribute__((packed));",
        "template <class T> struct S { T a; };",
        "/* struct S { u32 a; }; */",
        "#pragma pack(1)",
        "#define u32 u64",
    ],
)
def test_a_declaration_that_is_not_understood(parse, code):
    with pytest.raises(ValueError, match="Python cannot read") as caught:
        parse(code)
    assert code in str(caught.value)
