-- Format 1 of the case store. Times are Unix times in seconds.

-- A decision on an aggregation unit. A later case of that `unit` replaces it. `row` is its row of `score`, as JSON.
CREATE TABLE cases (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    received REAL NOT NULL,
    unit TEXT NOT NULL,
    guard TEXT NOT NULL,
    settings TEXT NOT NULL,
    digest TEXT NOT NULL,
    study TEXT NOT NULL,
    series TEXT NOT NULL,
    device TEXT NOT NULL,
    patient TEXT NOT NULL,  -- a hash
    decision TEXT NOT NULL,
    label TEXT,
    score REAL,
    p_value REAL,
    unfamiliar INTEGER NOT NULL,
    sampled INTEGER NOT NULL,
    worst INTEGER NOT NULL,  -- its frame
    row TEXT NOT NULL
);
CREATE INDEX cases_of_unit ON cases (unit, number);
CREATE INDEX cases_for_trend ON cases (device, received, decision, sampled, label);
CREATE INDEX cases_for_alarm ON cases (guard, patient, decision, unfamiliar, received, device);
CREATE INDEX cases_offered ON cases (p_value) WHERE decision != 'accept' OR sampled;

CREATE TABLE replacements (
    earlier INTEGER PRIMARY KEY REFERENCES cases ON DELETE CASCADE,
    later INTEGER NOT NULL
);

-- `kind` is class, junk or undo. `seen` is the last review shown to the reviewer or, for an undo, the review undone.
CREATE TABLE reviews (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    of_case INTEGER NOT NULL REFERENCES cases ON DELETE CASCADE,
    reviewed REAL NOT NULL,
    reviewer TEXT NOT NULL,
    kind TEXT NOT NULL,
    label TEXT,
    seen INTEGER NOT NULL
);
CREATE INDEX reviews_of_case ON reviews (of_case);

CREATE TRIGGER cases_never_change BEFORE UPDATE ON cases BEGIN SELECT RAISE(ABORT, 'a case never changes'); END;
CREATE TRIGGER reviews_never_change BEFORE UPDATE ON reviews BEGIN SELECT RAISE(ABORT, 'a review never changes'); END;

-- The consensus of a case's active reviews, where they agree. It is derived from `reviews`.
CREATE TABLE answers (
    of_case INTEGER PRIMARY KEY REFERENCES cases ON DELETE CASCADE,
    kind TEXT NOT NULL,
    label TEXT,
    reviewer TEXT NOT NULL,
    reviewed REAL NOT NULL
);

-- Each scored frame, so that a late slice can join its series. `facts` is a `FrameMetadata`; `line` a journal line.
CREATE TABLE frames (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    unit TEXT NOT NULL,
    arrived REAL NOT NULL,
    is_pending INTEGER NOT NULL,
    scored_by TEXT NOT NULL,
    input TEXT NOT NULL,
    facts TEXT NOT NULL,
    line BLOB NOT NULL
);
CREATE INDEX frames_of_unit ON frames (unit);
CREATE INDEX frames_of_input ON frames (input);
CREATE INDEX frames_pending ON frames (unit, arrived) WHERE is_pending;

-- Model inputs, only while the case is undecided, waiting or reviewed. `look` is a count sketch of the embedding.
CREATE TABLE pictures (
    frame INTEGER PRIMARY KEY REFERENCES frames ON DELETE CASCADE,
    patient TEXT NOT NULL,
    look BLOB,
    pixels BLOB NOT NULL,
    heat_map BLOB
);

-- The idempotency keys of ingested files.
CREATE TABLE arrivals (key TEXT PRIMARY KEY, arrived REAL NOT NULL) WITHOUT ROWID;

CREATE VIEW current_cases AS SELECT * FROM cases WHERE number NOT IN (SELECT earlier FROM replacements);
CREATE VIEW waiting_cases AS SELECT * FROM current_cases
    WHERE (decision != 'accept' OR sampled) AND number NOT IN (SELECT of_case FROM answers);
