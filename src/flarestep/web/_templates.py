"""The templates, and the words and helpers that they are given."""

import shlex

import jinja2

from flarestep.client.views import _wording
from flarestep.client.views._elapsed import elapsed
from flarestep.client.views._story import story_of
from flarestep.client.views._undoing import advice_after
from flarestep.core.model._keys import unescape
from flarestep.core.values._json import dumps
from flarestep.core.values._names import digest, to_run_id
from flarestep.web import _text
from flarestep.web._answers import forms_for, typed_result

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("flarestep.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters.update(
    elapsed=elapsed,
    relative=_text.relative,
    stamp=_text.stamp,
    excerpt=_text.excerpt,
    count_of=_wording.count_of,
    json=dumps,
    commas="{:,}".format,
    anchor=lambda text: f"at-{digest(text)[:10]}",
    run_id=lambda address: to_run_id(*address),
    unescape=unescape,
    step_name=_wording.name_of_step,
    place=_wording.place_of,
    reason=_wording.reason_for,
    remedies=_wording.remedies_for,
    no_worker=_wording.no_worker_for,
    woken=_wording.why_no_answer,
    story=story_of,
    advice_after=advice_after,
    answer_forms=forms_for,
    typed_result=typed_result,
    shell=shlex.join,
)
