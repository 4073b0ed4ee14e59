"""Nights to assess, and the report as a parser sees it."""

import html.parser
import shlex

import shardmill
from tests.support.nights import night


class Page(html.parser.HTMLParser):
    def __init__(self, target, file):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.status = shardmill.Repository(target).report(file)
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def publish(project, *nights, rows=10):
    for ago in nights:
        project.run(night(ago), range(ago, ago + rows))
    return project


def advice_in(status):
    """Each command that a finding advises, with that finding."""
    return [(finding, shlex.split(command)[1:]) for finding in status.attention for command in finding.commands]
