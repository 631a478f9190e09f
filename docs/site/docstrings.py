"""Shows a docstring's examples as code, and the pages that it names as links."""

import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
DIRECTIVE = re.compile(r" +# doctest:.*")
PAGE = re.compile(r"docs/(\w+\.md)")


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = PAGE.sub(r"[\g<0>](\1)", DIRECTIVE.sub("", obj.docstring.value))
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", text)
