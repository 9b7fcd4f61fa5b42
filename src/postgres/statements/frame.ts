import type { Link, Statement, Terms } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { words } from "../../sqltext/tokens.js"
import { type Step, step } from "../protocol/Request.js"

export const READ_ONLY_TRANSACTION = "25006"

export const BEGIN = step("BEGIN")
export const BEGIN_READ_ONLY = step("BEGIN READ ONLY")
export const ROLLBACK = step("ROLLBACK")
export const COMMIT = step("COMMIT")
/** A COMMIT that fails would give the session back to the pooler uncleaned. This fails in its place, inside the transaction. */
export const CHECK_CONSTRAINTS = step("SET CONSTRAINTS ALL IMMEDIATE")
// Releasing the savepoint makes the transaction writable again.
const ENTER_READ_ONLY = [step("SAVEPOINT read_only"), step("SET TRANSACTION READ ONLY")]
/** For a text that begins transactions of its own. The session is then read-only until the cleaning undoes this. */
const READ_ONLY_SESSION = [BEGIN, step("SET default_transaction_read_only = on"), COMMIT]
const LEAVE_READ_ONLY = [step("RELEASE read_only")]

export const opening = ({ isolation, readOnly }: Terms): Step =>
  isolation
    ? step(`BEGIN ISOLATION LEVEL ${isolation}${readOnly ? " READ ONLY" : ""}`)
    : readOnly
      ? BEGIN_READ_ONLY
      : BEGIN

/** The transaction control that the pool puts round one statement. */
export interface Frame {
  readonly before: ReadonlyArray<Step>
  readonly after: ReadonlyArray<Step>
  /** `before` opens a transaction that is the pool's own, and `after` ends it. */
  readonly wraps?: boolean
  /** No transaction is open afterwards, so a pooler would give the session to somebody else. */
  readonly releases?: boolean
  /** The statement may commit and then fail, which would skip the pooler's steps. So those follow in a second request. */
  readonly handsBackApart?: boolean
}

const bare: Frame = { before: [], after: [] }

const needsTopLevel = words("vacuum call cluster reindex discard lock declare")
const mayNeedTopLevel = /\b(concurrently|database|tablespace|system|subscription|commit|rollback)\b/i

/** Whether it means the same between BEGIN and COMMIT. A script is one transaction anyway. */
export const fitsTransaction = ({ text }: Statement, traits: Traits): boolean =>
  !traits.controlsTransaction &&
  (!traits.single ||
    traits.isQuery ||
    traits.verb === "copy" ||
    !(needsTopLevel.has(traits.verb) || mayNeedTopLevel.test(text)))

/** What a statement finds on its connection. */
export interface Situation {
  /** The borrower's transaction. */
  readonly transaction: "none" | "open" | "failed"
  /** No statement has run in that transaction, if there is one. */
  readonly isFresh: boolean
  readonly link: Link
  /** The statement needs a session of a transaction pooler, which is ours only while a transaction is open. */
  readonly pooled: boolean
  /** It is a cursor or COPY, so nothing can be sent behind it until it has ended. */
  readonly isInteractive: boolean
  /** It is in one request with the steps round it, and so also in their implicit transaction. */
  readonly sharesRequest: boolean
  /** The session has a caller's settings, which no failure of a COMMIT may leave to a pooler's next client. */
  readonly hasSettings: boolean
  /** `reset` is not `"never"`. */
  readonly cleans: boolean
}

export const frame = (statement: Statement, traits: Traits, situation: Situation, needsTransaction = false): Frame => {
  const { transaction, pooled, isInteractive } = situation
  const open = transaction !== "none"
  if (statement.readOnly && traits.controlsTransaction) {
    const rest = frame({ text: statement.text }, traits, situation)
    return open ? rest : { ...rest, before: [...READ_ONLY_SESSION, ...rest.before] }
  }
  // A SET writes nothing, and the server takes no isolation under a savepoint.
  if (statement.readOnly && open && traits.single && traits.verb === "set") return bare
  if (statement.readOnly && open) return { before: ENTER_READ_ONLY, after: LEAVE_READ_ONLY }
  const commit = pooled ? [CHECK_CONSTRAINTS, COMMIT] : [COMMIT]
  if (statement.readOnly) return { before: [BEGIN_READ_ONLY], after: commit, wraps: true, releases: pooled }

  if (needsTransaction && !(traits.isQuery && situation.sharesRequest))
    return { before: [BEGIN], after: commit, wraps: true, releases: pooled }

  const releases = pooled && (traits.transaction === "ended" || (traits.transaction === "same" && !open))
  if (!releases) return bare
  if (!open && fitsTransaction(statement, traits)) return { before: [BEGIN], after: commit, wraps: true, releases }
  if (!isInteractive && (situation.hasSettings || !(open && traits.single)))
    return { before: [], after: [], handsBackApart: true }
  return { before: traits.commits && transaction === "open" ? [CHECK_CONSTRAINTS] : [], after: [], releases }
}

/**
 * Whether a simple query means the same in the extended protocol. There COPY reads what follows it as data, a `$1`
 * needs a value, and `pg_cursors` lists the query's own portal.
 */
export const fitsExtended = ({ text }: Statement, traits: Traits): boolean =>
  traits.single && traits.verb !== "copy" && !traits.hasPlaceholder && !text.includes("pg_cursors")
