import { LRUCache } from "lru-cache"
import { type Contents, lockFunction, readContents } from "./contents.js"
import { nextSettingsUse, setsSession, type SettingsUse } from "./settingsUse.js"
import { firstWord, split } from "./split.js"
import { type Syntax, words } from "./tokens.js"

const queryVerbs = words("select with values table insert update delete merge replace")
const readVerbs = words("select with values table")
const leavesData = words(
  "begin start commit end rollback abort savepoint release set reset show lock declare fetch move close"
)
const runsUnseenCode = words("call do execute copy")
const defines = words("create alter drop grant revoke comment explain prepare")

const opens = /^(begin(?! not atomic)|start transaction|xa (start|begin))\b|^(commit|end|rollback|abort).* and chain/
const commits = /^(commit|end|prepare transaction \?)(?! prepared)( |$)/
const rollsBack = /^(rollback|abort)\b(?! prepared| (\w+ )?to\b)|^xa (commit|rollback)\b/
const controls = /^(begin|start transaction|commit|end|rollback|abort|savepoint|release|prepare transaction|xa)\b/
const controlWord = /\b(begin|start|commit|end|rollback|abort|prepare|xa)\b/i

const ordinaryHeads: Record<Syntax, RegExp> = {
  postgres:
    /^(\(|(select|with|values|table|insert|update|delete|merge|show|explain|lock|fetch|move|close|notify|begin|start|commit|end|rollback|abort|savepoint|release|set (transaction|constraints))\b|set local (?!\.))/,
  mysql:
    /^(\(|(select|with|values|table|insert|update|delete|replace|show|start transaction|commit|rollback|savepoint|release)\b|begin( work)?$)/
}
const readsSession =
  /^\s*(select\b[^]{0,200}\b(last_insert_id|found_rows|row_count)\s*\(\s*\)|show\s+(warnings|errors))/i
const setsInComment = /^\s*\/\*M?!\d*\s*set\s+(?!\s|(@@)?(global|persist))[^;]*\*\/[\s;]*$/i

const MOST_REMEMBERED = 1_000
const MOST_CHARACTERS = 1_000_000
const LONGEST_REMEMBERED = 10_000

/**
 * What the text of a statement shows. Its keywords are certain, but functions, triggers and views can do more than the
 * text says. So `plain` and `onlyReads` only ever choose between two paths that are both safe.
 */
export class Traits {
  /** The first word. */
  readonly verb: string
  readonly single: boolean
  /** The state in which its BEGIN, COMMIT and ROLLBACK statements leave the transaction, if it succeeds. */
  readonly transaction: "same" | "open" | "ended" | "unknown" = "same"
  /** It has a statement that begins, ends or marks a transaction. */
  readonly controlsTransaction: boolean
  /** Its first statement is a COMMIT. */
  readonly commits: boolean
  /** It is one ROLLBACK of a whole transaction. */
  readonly rollsBack: boolean
  /** It has nothing but queries, data changes and transaction control. */
  readonly ordinary: boolean
  /** Whether it sets something for the session, and then goes on to use that. */
  readonly settingsUse: SettingsUse = "none"
  /** It has nothing but statements whose purpose is to change the session. */
  readonly onlySets: boolean
  readonly prepares: boolean
  /** It has a SET, or a call of `set_config`. */
  readonly maySet: boolean
  /** How it changes the number of channels and locks that the session holds. `-Infinity` releases all. */
  readonly holdings: number = 0
  private readonly locksTables: boolean
  private known: Contents | undefined = undefined

  constructor(
    private readonly sql: string,
    private readonly syntax: Syntax,
    private readonly harmless: ReadonlySet<string>
  ) {
    const parts = split(sql, syntax)
    const heads = parts?.map(({ head }) => head) ?? []
    for (const head of heads) {
      if (opens.test(head)) this.transaction = "open"
      else if (commits.test(head) || rollsBack.test(head)) this.transaction = "ended"
    }
    if (!parts && controlWord.test(sql)) this.transaction = "unknown"
    this.verb = firstWord(sql, syntax)
    this.single = heads.length === 1
    this.controlsTransaction = this.transaction === "unknown" || heads.some((head) => controls.test(head))
    this.commits = commits.test(heads[0] ?? this.verb)
    this.rollsBack = this.single && this.transaction === "ended" && rollsBack.test(heads[0]!) && this.verb !== "xa"
    this.ordinary = parts !== undefined && heads.every((head) => ordinaryHeads[syntax].test(head))
    const sets = parts?.map((part) => setsSession(part, syntax)) ?? [false]
    this.onlySets = sets.every(Boolean)
    for (const onlySets of sets)
      this.settingsUse = nextSettingsUse(this.settingsUse, { onlySets, settingsUse: onlySets ? "unused" : "none" })
    this.maySet = heads.some((head) => head.startsWith("set ")) || /set_config/i.test(sql)
    this.locksTables = syntax === "mysql" && !!heads.findLast((head) => /^(un)?lock /.test(head))?.startsWith("lock")
    this.prepares = /\bprepare\b/i.test(sql)
    if (this.takesLock || heads.some((head) => head.startsWith("listen "))) this.holdings = 1
    else if (/^\s*unlisten\s*\*|advisory_unlock_all|release_all_locks/i.test(sql)) this.holdings = -Infinity
    else if (/^\s*(unlisten|unlock)\s|advisory_unlock|release_lock/i.test(sql)) this.holdings = -1
  }

  /** It is one query or data change, as opposed to a script or a utility command. */
  get isQuery(): boolean {
    return this.single && queryVerbs.has(this.verb)
  }

  /** It is one COMMIT, after which no transaction is open. */
  get isCommit(): boolean {
    return this.commits && this.single && this.transaction === "ended" && this.verb !== "prepare"
  }

  /** It shows no sign of leaving anything in the session. */
  get plain(): boolean {
    return this.ordinary && !this.contents.mayChangeSession
  }

  /** It shows no sign of doing anything but read. */
  get onlyReads(): boolean {
    return this.plain && !this.contents.writes
  }

  /** It may change something that a rollback would undo, as far as its text shows. */
  get mayWrite(): boolean {
    if (this.single && leavesData.has(this.verb)) return false
    return !readVerbs.has(this.verb) || this.contents.writes || this.contents.callsRoutine
  }

  /** It looks like one read, so it can be batched if the server proves that. */
  get mayBatch(): boolean {
    return this.single && readVerbs.has(this.verb) && !this.contents.writes
  }

  /** It is one query that begins with a lasting `set_config`, and may do more. */
  get leadsWithSetConfig(): boolean {
    return this.maySet && this.single && /^\s*select\s+(pg_catalog\.)?set_config\b[^]*,\s*false\s*\)/i.test(this.sql)
  }

  /** It is one statement that asks MySQL about an earlier one. */
  get readsSession(): boolean {
    return this.syntax === "mysql" && this.single && readsSession.test(this.sql)
  }

  /** It is one SET for the session, in a comment that MySQL executes, as a dump has them. */
  get setsInComment(): boolean {
    return this.syntax === "mysql" && setsInComment.test(this.sql)
  }

  /** It may run a stored routine, as opposed to taking or releasing a lock, or setting a setting. */
  get callsRoutine(): boolean {
    return this.verb === "call" || (this.verb === "do" && this.syntax === "postgres") || this.contents.callsRoutine
  }

  /** It runs `currval` or `lastval`, as opposed to defining something that will. */
  get callsCurrval(): boolean {
    return /currval|lastval/i.test(this.sql) && !defines.has(this.verb) && this.contents.callsCurrval
  }

  /** It shows a sign of drawing a value from a sequence, perhaps through a default or a trigger. */
  get drawsFromSequence(): boolean {
    return runsUnseenCode.has(this.verb) || this.contents.draws || this.contents.writes
  }

  /** It may draw from a sequence before its own `currval` runs. */
  get drawsFirst(): boolean {
    return this.single && this.verb !== "with" ? this.contents.draws : this.drawsFromSequence
  }

  /** It is a COPY of a write's rows, which the server commits whether or not anybody reads them. */
  get copiesOutOfWrite(): boolean {
    return /\bcopy\s*\([^]*\b(insert|update|delete|merge)\b/i.test(this.sql)
  }

  /** It has a `$1`, outside its strings and comments. */
  get hasPlaceholder(): boolean {
    return /\$\d/.test(this.sql) && this.contents.hasPlaceholder
  }

  /** It takes a lock that lasts as long as the session. */
  get takesLock(): boolean {
    return this.locksTables || (!defines.has(this.verb) && lockFunction.test(this.sql) && this.contents.takesLock)
  }

  private get contents(): Contents {
    return (this.known ??= readContents(this.sql, this.syntax, this.harmless))
  }
}

export interface Classify {
  (sql: string): Traits
  /** Drops the cache, so that a pool with no connection is small. */
  readonly forget: () => void
}

/**
 * Counting each text as at least a thousandth of the whole bounds their number too. The cache's own `max` would do so
 * by allocating room for all of them at the start.
 */
const sizeOf = (_traits: Traits, sql: string): number => Math.max(sql.length, MOST_CHARACTERS / MOST_REMEMBERED)

/** Services repeat their statements, so the traits of the most recently used texts are kept. */
export const makeClassifier = (syntax: Syntax, harmlessFunctions: Iterable<string>): Classify => {
  const harmless = new Set([...harmlessFunctions].flatMap((name) => [name, name.toLowerCase()]))
  let cache: LRUCache<string, Traits> | undefined
  // One call asks about its text several times in a row.
  let latestText: string | undefined
  let latest: Traits | undefined
  const classify = (sql: string): Traits => {
    if (sql === latestText) return latest!
    if (sql.length > LONGEST_REMEMBERED) return new Traits(sql, syntax, harmless)
    cache ??= new LRUCache({ maxSize: MOST_CHARACTERS, sizeCalculation: sizeOf })
    let traits = cache.get(sql)
    if (!traits) cache.set(sql, (traits = new Traits(sql, syntax, harmless)))
    latestText = sql
    return (latest = traits)
  }
  return Object.assign(classify, { forget: (): void => void (cache = latestText = latest = undefined) })
}
