import shutil
import zipfile

import pytest

from engine.base.errors import UserError
from engine.case import Message
from engine.prompt import sandbox
from engine.prompt.budget import fit
from engine.prompt.prompter import Prompter
from engine.prompt.template import ModelTemplate
from tests.support import case, dmlchat, dmlchat_json

HELLO = [{"role": "user", "content": "Hello"}]
SECRET = "my diagnosis is private"
PHI_3 = "{% for m in messages %}{% if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}"
GEMMA_2 = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}" + PHI_3


def render(source, messages=HELLO):
    return ModelTemplate(source, {}, "model").render(messages)


def model_with(tiny, tmp_path, source):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(source)
    return folder


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999)|list %}{% for a in r %}{% for b in r if b < 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_never_ends_is_stopped(monkeypatch, source):
    monkeypatch.setattr(sandbox, "TIME_LIMIT_S", 0.1)

    with pytest.raises(UserError, match=r"chat template was still running after the limit .* Use another model"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10 ** 12 }}",
        "{{ 10 ** 12 * [0] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'|center(10 ** 12) }}",
        "{{ ['a']|map('center', width=10 ** 12)|list }}",
        "{{ 'a'.ljust(10 ** 12) }}",
        "{{ '%999999999999s' % 'a' }}",
        "{{ '{:>999999999999}'.format('a') }}",
        "{{ [1]|batch(10 ** 12, 0)|list }}",
        "{{ [[1]]|tojson(indent=10 ** 12) }}",
        "{% set s = 'a' * 10 ** 6 %}{{ s|replace('a', s) }}",
        "{% set s = 'a' * 10 ** 6 %}{{ s.replace('', s) }}",
        "{% set s = 'a' * 10 ** 6 %}{{ s.join(s) }}",
        "{% set s = 'a' * 10 ** 6 %}{{ s|join(s) }}",
        "{% set s = 'a' * 10 ** 6 %}{% set t %}{% for a in s %}{{ s ~ a }}{% endfor %}{% endset %}",
        "{% set n = namespace(s='ab') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s=[0]) %}{% for a in range(60) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
        "{% set n = namespace(s=9) %}{% for a in range(60) %}{% set n.s = n.s * n.s %}{% endfor %}",
        "{{ 1 }}" * 50_000,
    ],
    ids=lambda source: source[-40:],
)
def test_a_template_cannot_fill_the_memory(source):
    with pytest.raises(UserError, match=r"chat template (made|is longer) .*, so it was stopped"):
        render(source)


def test_the_limits_leave_a_long_chat_and_the_usual_helpers_alone():
    source = (
        "{% set n = namespace(all='') %}{% for m in messages %}{% set n.all = n.all + m.content[:1] %}"
        "{{ '%s:' % m.role }}{{ m.content|replace('a', 'a longer text')|trim|indent(2) }}{{ '' if loop.last else '|' }}"
        "{% endfor %}{{ n.all|length }}{{ messages[:2]|map(attribute='role')|join(', ') }}{{ {'é': 1}|tojson }}"
        "{{ '{}!'.format('-'.join(['x', 'y'])) }}{% for a, b in {1: 2}.items() %}{{ a + b }}{% endfor %}"
    )
    messages = [{"role": "user", "content": "x" * 2000}] * 1000

    assert render(source, messages) == "|".join([f"user:{'x' * 2000}"] * 1000) + '1000user, user{"é": 1}x-y!3'


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("{{ raise_exception('Bad message: ' + messages[0].content[3:12]) }}", "Bad message"),
        ("{% if 'my' in messages[0].content %}{{ raise_exception('Not here: ' ~ messages) }}{% endif %}", "Not here"),
        ("{{ {'[message]': {'a': 1}}[messages[0].content].a }}", "UndefinedError"),
    ],
)
def test_a_templates_error_quotes_no_message(source, said):
    with pytest.raises(UserError, match=said) as raised:
        render(source, [{"role": "user", "content": SECRET}])

    assert "diagnosis" not in str(raised.value)


def test_a_default_report_has_nothing_that_the_template_quoted(tiny, tmp_path):
    model = model_with(tiny, tmp_path, "{{ raise_exception('Bad: ' + messages[0].content[3:12]) }}")
    dmlchat_json("ask", SECRET, "--model", model, "--save-case", tmp_path / "case.json", status=1)

    dmlchat("report", "--case", tmp_path / "case.json", "--out", tmp_path / "report.zip")

    with zipfile.ZipFile(tmp_path / "report.zip") as report:
        everything = b"".join(map(report.read, report.namelist()))
    assert b"chat template failed" in everything and b"diagnosis" not in everything


@pytest.mark.parametrize("source", [PHI_3, GEMMA_2])
async def test_a_system_prompt_without_a_place_goes_before_the_first_message(service, tiny, tmp_path, source):
    model = model_with(tiny, tmp_path, source)
    messages = [Message("system", "Be brief."), Message("user", "A"), Message("assistant", "B"), Message("user", "C")]
    prompter = Prompter(model)

    assert prompter.decode(prompter.encode(messages)) == "<user>Be brief.\n\nA<assistant>B<user>C"
    assert "before the first message" in (await service.host.run(case(model, messages))).notices[-1]
    assert not Prompter(tiny).framing(messages).notices


def test_a_message_far_beyond_the_context_is_refused_from_its_start(tiny, monkeypatch):
    prompter, read = Prompter(tiny), []
    tokenise = prompter._tokenise
    monkeypatch.setattr(prompter, "_tokenise", lambda text, **how: read.append(len(text)) or tokenise(text, **how))

    with pytest.raises(UserError, match=r"needs about 1,9\d\d,\d{3} tokens .* holds 4,096"):
        fit(prompter, [Message("user", "word " * 390_000)], 4096, None)

    assert sum(read) <= 50_000
    assert len(fit(prompter, [Message("user", "word " * 24_000)], 131_072, None)[0]) > 120_000
