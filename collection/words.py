"""What a source says of the images that the table already has: corrections, verdicts, renames.

One rule serves every source. It says only what differs from what it said before. A review list
that comes for the first time said what it was issued with.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from collection.table import Row, Table, Word
from folders.files import Entry

FEWEST = 5  # images that, under a new name, show a rename of a class that has many more


class Claim(NamedTuple):
    entry: Entry
    row: Row
    now: Word
    before: Word
    spoke: bool  # before is this speaker's own last word


class Names(NamedTuple):
    former: dict[str, str]  # names that the source still uses, and what those classes are called
    renames: dict[str, str]  # that the source makes

    def today(self, name: str) -> str:
        """The class that a name from before this source stands for, once it is merged."""
        name = self.former.get(name, name)
        return self.renames.get(name, name)

    def meant(self, name: str) -> str:
        """The class that the source means by a name."""
        return self.today(name) if name in self.former else name


def commonest(names: Iterable[str]) -> str:
    return Counter(names).most_common(1)[0][0]


def claim_of(entry: Entry, row: Row, source: str, rejected: set[str], remember: bool) -> Claim:
    # A later list may be saved under the same name, but it is issued with other values.
    speaker = f"{source} {entry.issued.label} {entry.issued.kept}" if entry.issued else source
    now = Word(speaker, entry.name, entry.kept)
    own = [word for word in row.words if word.speaker == speaker and remember]
    listed = "no" if row.id in rejected else "yes"
    if own:
        before = own[-1]._replace(kept=own[-1].kept or listed)
    elif entry.issued:
        before = Word(speaker, entry.issued.label, entry.issued.kept)
    else:  # a label that the image has had is no news
        before = Word(speaker, entry.name if entry.name in row.labels else row.label, listed)
    return Claim(entry, row, now, before, bool(own))


def is_another_copy(claims: list[Claim]) -> bool:
    """Whether a list has edits, but none where the last file of its name had them."""
    edited = [claim for claim in claims if claim.entry.edited]
    return bool(edited) and not any(claim.spoke for claim in edited)


def claims_of(pairs: list[tuple[Entry, Row]], source: str, rejected: set[str]) -> list[Claim]:
    claims = [claim_of(*pair, source, rejected, remember=True) for pair in pairs]
    if is_another_copy(claims):
        return [claim_of(*pair, source, rejected, remember=False) for pair in pairs]
    return claims


def find_names(claims: list[Claim], table: Table, source: str) -> Names:
    classes = table.names()
    listed = {claim.row.id for claim in claims}
    groups = defaultdict[str, list[Claim]](list)
    for claim in claims:
        groups[claim.before.label].append(claim)
    former = {
        name: commonest(claim.row.label for claim in group)
        for name, group in groups.items()
        if name not in classes
    }

    renames = {}
    for name, group in groups.items():
        said = Counter(claim.now.label for claim in group)
        if name in said:
            continue
        old = former.get(name, name)
        (new, count) = said.most_common(1)[0]
        members = [row for row in table.rows if row.label == old]
        # A table of corrections lists some of the images that came together. A rename lists all.
        others = {claim.row.source for claim in group} - {source}
        whole = all(row.id in listed for row in members if row.source in others)
        enough = 2 * count > len(members) or (new not in classes and count >= FEWEST)
        if whole and enough and 2 * count > len(group) and new != old:
            renames[old] = former.get(new, new)
    return Names(former, renames)


def hear(claim: Claim, row: Row, names: Names) -> tuple[Row, str]:
    """The claim's row, with its classes renamed, after this word; and what to call the change."""
    entry, _, now, before, spoke = claim
    rekept = now.kept not in ("", before.kept)
    # A plain table's first kept is measured against the run's opinion, which can change.
    first_kept = now.kept and not spoke and not entry.issued
    if now.label != before.label or rekept or first_kept:
        row = row._replace(words=(*row.words, now))

    label = names.meant(now.label)
    relabelled = label != names.today(before.label)
    if not entry.issued:
        known = {row.label} if spoke else set(map(names.today, claim.row.labels))
        relabelled = relabelled and label not in known
    if not (relabelled or rekept):
        return row, ""

    start = entry.issued or before
    verdict: bool | None = True
    if now.kept == "no" and start.kept == "yes":
        verdict, change = False, "left out"
        label = label if relabelled else row.label
    elif entry.issued and not entry.edited:
        verdict = start.kept == "yes" if entry.issued.ruled else None
        change = "set back"
        if row.label != names.today(before.label):  # someone has corrected it since
            return row, ""
    else:
        change = "confirmed" if label == row.label else "relabelled"
    if (label, verdict) == (row.label, row.verdict):
        return row, ""
    return row._replace(label=label, verdict=verdict), change
