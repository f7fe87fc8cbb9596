import io
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from rich.console import Console

from replay import check
from replay.api.gate import Verdict
from replay.api.report import build_result_page
from replay.output.gate import format_junit, format_markdown
from replay.output.terminal import print_page

MARKUP = "</script> [red] =1+1 a|b *c* _d_ `e` [f](g) &amp; ~~h~~ ]]> <!--"


def test_junit_and_markdown_name_each_failure(log, write_baseline, tmp_path):
    junit, markdown = tmp_path / "out" / "gate.xml", tmp_path / "gate.md"
    verdict = check(log, write_baseline(), {"window": "1m"}, junit=junit, markdown=markdown)
    suite = ElementTree.parse(junit).find("testsuite")
    assert [failure.get("message") for failure in suite.iter("failure")] == verdict.failures != []
    assert (int(suite.get("tests")), int(suite.get("failures"))) == (
        len(suite.findall("testcase")),
        len(verdict.failures),
    )
    page = MarkdownIt("commonmark").enable("table").render(markdown.read_text())
    assert page.count(">WORSE</td>") == len(verdict.failures)
    assert "online.coverage went from" in repr(verdict)


def test_user_text_is_escaped_in_every_format():
    verdict = Verdict(baseline=MARKUP, problems=[MARKUP + "\x1b\x00\uffff"], notes=[MARKUP + "\n# x"])

    assert ElementTree.fromstring(format_junit(verdict).encode()).find(".//failure").text.startswith(MARKUP)

    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(format_markdown(verdict))
    tokens = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in tokens} == {"text", "strong_open", "strong_close"}
    assert sum(MARKUP in token.content for token in tokens) == 3
    assert sum(block.type == "heading_open" for block in blocks) == 1

    console = Console(file=io.StringIO(), width=200)
    print_page(build_result_page(verdict), console)
    assert console.file.getvalue().count(MARKUP) == 3
    assert "\x1b" not in console.file.getvalue()
