// A user's tags or corrections as a map from item id to value, persisted in localStorage.
//
// Users' browsers hold data under these keys, so the keys and the format of their values must not change.
// Each item has a separate key, so that two tabs cannot overwrite each other's changes.
//   fungiclef/SCOPE/KIND/ID              the item's value history; the last value is current, and "" means none
//   fungiclef/SCOPE/KIND-replaced/ID     likewise, for an unexported value that an input file replaced
//   fungiclef/snapshots/KIND/SOURCE_ID   {rows, reportTime, writeTime}: a file when it was exported or last imported
const MAX_SNAPSHOT_COUNT = 20;

// localStorage throws when it is disabled (as in a notebook's iframe) or full.
const safeStorage = {
  listKeys() {
    try {
      return Object.keys(localStorage);
    } catch {
      return [];
    }
  },
  readJson(key) {
    try {
      return JSON.parse(localStorage.getItem(key));
    } catch {
      return null;
    }
  },
  // Returns whether the value was stored.
  writeJson(key, value) {
    try {
      localStorage.setItem(key, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  },
};

// Value histories by item id. They are replicated under every scope, and the longest replica is the newest.
class HistoryStore {
  #keyPrefixes;
  #unstoredHistories = new Map();

  constructor(scopes, kind) {
    this.#keyPrefixes = scopes.map((scope) => `fungiclef/${scope}/${kind}/`);
  }

  // Returns undefined if the item has never had a value.
  getValue(id) {
    return this.#readHistory(id).at(-1);
  }

  // Returns whether the value was stored.
  setValue(id, value) {
    const history = [...this.#readHistory(id), value];
    const isStored = this.#keyPrefixes.every((prefix) => safeStorage.writeJson(prefix + id, history));
    if (!isStored) this.#unstoredHistories.set(id, history);
    return isStored;
  }

  readValues() {
    const ids = new Set(this.#unstoredHistories.keys());
    for (const key of safeStorage.listKeys()) {
      const matchingPrefix = this.#keyPrefixes.find((prefix) => key.startsWith(prefix));
      if (matchingPrefix) ids.add(key.slice(matchingPrefix.length));
    }
    return new Map([...ids].map((id) => [id, this.getValue(id)]));
  }

  #readHistory(id) {
    let longestHistory = this.#unstoredHistories.get(id) ?? [];
    for (const prefix of this.#keyPrefixes) {
      const replica = safeStorage.readJson(prefix + id) ?? [];
      if (replica.length > longestHistory.length) longestHistory = replica;
    }
    return longestHistory;
  }
}

class AnnotationStore {
  #values;
  #replacedValues;
  #snapshotPrefix;
  #defaultValues = new Map();  // file rows that apply to this page only, where the browser has no value
  hasUnsavedChanges = false;  // a change is neither stored nor exported

  constructor(scopes, kind, inputFile) {
    this.#values = new HistoryStore(scopes, kind);
    this.#replacedValues = new HistoryStore(scopes, `${kind}-replaced`);
    this.#snapshotPrefix = `fungiclef/snapshots/${kind}/`;
    if (inputFile) this.#mergeFile(inputFile);
  }

  // Returns the non-empty values and replaced values, sorted by id, including those of items that are not on this page.
  readState() {
    const toSortedMap = (entries) => {
      const nonEmptyEntries = [...entries].filter(([, value]) => value);
      return new Map(nonEmptyEntries.sort(([firstId], [secondId]) => (firstId < secondId ? -1 : 1)));
    };
    return {
      values: toSortedMap(new Map([...this.#defaultValues, ...this.#values.readValues()])),
      replacedValues: toSortedMap(this.#replacedValues.readValues()),
    };
  }

  setValue(id, value) {
    if (!this.#values.setValue(id, value)) this.hasUnsavedChanges = true;
    this.discardReplacedValue(id);
  }

  discardReplacedValue(id) {
    if (this.#replacedValues.getValue(id)) this.#replacedValues.setValue(id, "");
  }

  // Returns the export id, by which a later report finds these rows as its merge base.
  recordExport(values) {
    const exportId = `export-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
    this.#writeSnapshot(exportId, values, 0);
    this.hasUnsavedChanges = false;
    return exportId;
  }

  // Three-way merge. A row that differs from the base was edited in the file, and takes precedence. Any other row keeps
  // the browser's value. Each edit is applied once, so a reload or an older report cannot revert later changes.
  #mergeFile({rows, sourceIds, reportTime, initialBase, isPersistent}) {
    const fileValues = new Map(rows);
    this.#defaultValues = fileValues;
    const snapshots = sourceIds.map((sourceId) => safeStorage.readJson(this.#snapshotPrefix + sourceId)).filter(Boolean);
    const isApplied = snapshots.some((snapshot) => snapshot.reportTime >= reportTime);
    if (isApplied) return;

    const baseValues = new Map(snapshots.length ? snapshots.flatMap((snapshot) => snapshot.rows) : initialBase);
    for (const id of new Set([...fileValues.keys(), ...baseValues.keys()])) {
      const fileValue = fileValues.get(id) ?? "";
      const baseValue = baseValues.get(id) ?? "";
      const browserValue = this.#values.getValue(id);
      if (browserValue === undefined) {
        if (isPersistent) this.#values.setValue(id, fileValue);
      } else if (fileValue !== baseValue && fileValue !== browserValue) {
        if (browserValue && browserValue !== baseValue) this.#replacedValues.setValue(id, browserValue);
        this.#values.setValue(id, fileValue);
      }
    }
    for (const sourceId of sourceIds) this.#writeSnapshot(sourceId, fileValues, reportTime);
  }

  // Also evicts the least recently written snapshots.
  #writeSnapshot(sourceId, values, reportTime) {
    safeStorage.writeJson(this.#snapshotPrefix + sourceId, {rows: [...values], reportTime, writeTime: Date.now()});
    const keys = safeStorage.listKeys().filter((key) => key.startsWith(this.#snapshotPrefix));
    const writeTimes = new Map(keys.map((key) => [key, safeStorage.readJson(key).writeTime]));
    keys.sort((firstKey, secondKey) => writeTimes.get(secondKey) - writeTimes.get(firstKey));
    for (const key of keys.slice(MAX_SNAPSHOT_COUNT)) localStorage.removeItem(key);
  }
}
