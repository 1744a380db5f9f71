"""ray-llm's `prompt_format` as a Jinja chat template that renders the same prompt."""

import json
from collections.abc import Mapping
from string import Formatter

from moorage.formats.tree import Tree


def chat_template_for(written: Tree) -> str:
    """The format's own text appears only inside string literals, so none of it can be read as Jinja."""
    inside_user = bool(written["system_in_user"].data)
    strip = "" if written["strip_whitespace"].data is False else " | trim"
    turn = {"instruction": f"(message.content{strip})"}
    # Inside a user's turn, ray-llm neither strips a system message nor drops an empty one that was sent.
    system = _filled(written["system"], {"instruction": "instruction" if inside_user else f"(instruction{strip})"})
    if not written["add_system_tags_even_if_message_is_empty"].data:
        system += f" if {'sent or ' * inside_user}instruction else ''"
    user = _filled(written["user"], turn | ({"system": "pending.system"} if inside_user else {}))
    default = _literal(written["default_system_message"].text)
    lines = [
        "{%- set sent = messages | selectattr('role', 'equalto', 'system') | list %}",
        "{%- if sent | length > 1 %}{{ raise_exception('only one system message can be sent') }}{% endif %}",
        f"{{%- set instruction = sent[0].content if sent else {default} %}}",
        f"{{%- set system = {system} %}}",
        "{%- set pending = namespace(system=system) %}" if inside_user else "{{- system }}",
        "{%- for message in messages %}",
        "  {%- if message.role == 'user' %}",
        f"    {{{{- {user} }}}}",
        *(["    {%- set pending.system = '' %}"] if inside_user else []),
        "  {%- elif message.role == 'assistant' %}",
        f"    {{{{- {_filled(written['assistant'], turn)} }}}}",
        "  {%- endif %}",
        "{%- endfor %}",
        f"{{{{- {_literal(written['trailing_assistant'].text)} -}}}}",
    ]
    return "\n".join(lines) + "\n"


def _filled(template: Tree, fields: Mapping[str, str]) -> str:
    """What `str.format` does with it, as a Jinja expression."""
    try:
        pieces = list(Formatter().parse(template.text))
    except ValueError as cause:
        raise template.invalid(f"{cause}; write a brace twice to mean the brace itself") from None
    parts = []
    for text, field, spec, conversion in pieces:
        if field is not None and (field not in fields or spec or conversion):
            raise template.invalid(f"it can hold only {' and '.join(f'{{{name}}}' for name in fields)}")
        parts += [_literal(text)] * bool(text) + ([fields[field]] if field else [])
    return f"({' ~ '.join(parts)})" if parts else _literal("")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
