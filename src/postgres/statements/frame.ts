import type { Statement, Terms } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { words } from "../../sqltext/tokens.js"
import { encode } from "../compat/internals.js"
import { type Packet, type Passenger, type Step, step } from "../protocol/Pipeline.js"

export const READ_ONLY_TRANSACTION = "25006"

export const BEGIN = step("BEGIN")
export const BEGIN_READ_ONLY = step("BEGIN READ ONLY")
export const ROLLBACK = step("ROLLBACK")
export const COMMIT = step("COMMIT")
/** A COMMIT that fails gives the session back to the pooler. This fails in its place, and keeps it. */
export const CHECK_CONSTRAINTS = step("SET CONSTRAINTS ALL IMMEDIATE")
// Releasing the savepoint makes the transaction writable again.
const ENTER_READ_ONLY = [step("SAVEPOINT read_only"), step("SET TRANSACTION READ ONLY")]
/** For a text with transactions of its own. Its loan is read-only throughout, and the cleaning undoes this. */
const READ_ONLY_SESSION = [BEGIN, step("SET default_transaction_read_only = on"), COMMIT]
const LEAVE_READ_ONLY = [step("RELEASE read_only")]

export const opening = ({ isolation, readOnly }: Terms): Step =>
  isolation
    ? step(`BEGIN ISOLATION LEVEL ${isolation}${readOnly ? " READ ONLY" : ""}`)
    : readOnly
      ? BEGIN_READ_ONLY
      : BEGIN

/** What goes round one statement, apart from cleaning. */
export interface Frame {
  readonly before: ReadonlyArray<Step>
  readonly after: ReadonlyArray<Step>
  /** `before` opens a transaction that is the pool's own, and `after` ends it. */
  readonly wraps?: boolean
  /** No transaction is open afterwards, so a pooler would give the session to somebody else. */
  readonly releases?: boolean
  /** It may commit and then fail, so what a pooler needs follows in a second packet, which keeps the session too. */
  readonly partsBehind?: boolean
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

export interface Footing {
  /** The borrower's transaction. */
  readonly transaction: "none" | "open" | "failed"
  /** The server's session is ours only while a transaction is open. */
  readonly shared: boolean
  /** pg writes it whole, so that more can be sent behind it. */
  readonly whole: boolean
  /** It shares its packet with the steps round it, and so also their implicit transaction. */
  readonly joins: boolean
  /** The session has a request's settings, which no failure of a COMMIT may leave to a stranger. */
  readonly hasSettings: boolean
}

export const frame = (statement: Statement, traits: Traits, footing: Footing, needsTransaction = false): Frame => {
  const { transaction, shared, whole } = footing
  const open = transaction !== "none"
  if (statement.readOnly && traits.controlsTransaction) {
    const rest = frame({ text: statement.text }, traits, footing)
    return open ? rest : { ...rest, before: [...READ_ONLY_SESSION, ...rest.before] }
  }
  if (statement.readOnly && open) return { before: ENTER_READ_ONLY, after: LEAVE_READ_ONLY }
  const commit = shared ? [CHECK_CONSTRAINTS, COMMIT] : [COMMIT]
  if (statement.readOnly) return { before: [BEGIN_READ_ONLY], after: commit, wraps: true, releases: shared }

  if (needsTransaction && !(traits.isQuery && footing.joins))
    return { before: [BEGIN], after: commit, wraps: true, releases: shared }

  const releases = shared && (traits.transaction === "ended" || (traits.transaction === "same" && !open))
  if (!releases) return bare
  if (!open && fitsTransaction(statement, traits)) return { before: [BEGIN], after: commit, wraps: true, releases }
  if (whole && (footing.hasSettings || !(open && traits.single))) return { before: [], after: [], partsBehind: true }
  return { before: traits.commits && transaction === "open" ? [CHECK_CONSTRAINTS] : [], after: [], releases }
}

export const SIMPLE_QUERY = 0x51

export const textOf = (simpleQuery: Buffer): string => simpleQuery.toString("utf8", 5, simpleQuery.length - 1)

/** The four messages that say the same as a simple query. */
export const toExtended = (text: string): Array<Buffer> => [
  encode((protocol) => protocol.parse({ text })),
  ...RUN_UNNAMED
]
const RUN_UNNAMED = [
  encode((protocol) => protocol.bind({})),
  encode((protocol) => protocol.describe({ type: "P" })),
  encode((protocol) => protocol.execute({}))
]

/**
 * Whether a simple query means the same in the extended protocol. There COPY reads what follows it as data, a `$1`
 * needs a value, and `pg_cursors` lists the query's own portal.
 */
export const fitsExtended = ({ text }: Statement, traits: Traits): boolean =>
  traits.single && traits.verb !== "copy" && !traits.hasPlaceholder && !text.includes("pg_cursors")

/** Fits what pg wrote into a packet. A simple query that `sharesPacket` is sent in the extended protocol. */
export const asPassenger = (messages: ReadonlyArray<Buffer>, sharesPacket: boolean): Passenger => {
  const first = messages[0]!
  if (first[0] !== SIMPLE_QUERY) return { messages: messages.slice(0, -1), endsPacket: false }
  return sharesPacket ? { messages: toExtended(textOf(first)), endsPacket: false } : { messages, endsPacket: true }
}

const COMMIT_FIRST = "COMMIT;"

/** Has a script begin by ending the empty transaction that has kept a pooler's session for it. */
export const afterCommit = ({ messages }: Passenger): Pick<Packet, "before"> & { readonly passenger: Passenger } => ({
  before: [{ bytes: Buffer.alloc(0), count: 1 }],
  passenger: {
    messages: [encode((protocol) => protocol.query(COMMIT_FIRST + textOf(messages[0]!)))],
    endsPacket: true,
    offset: COMMIT_FIRST.length
  }
})
