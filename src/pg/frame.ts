import type { Statement } from "../driver/Wire.js"
import type { Traits } from "../sqltext/classify.js"
import { words } from "../sqltext/tokens.js"
import { encode } from "./internals.js"
import { type Passenger, type Step, step } from "./Packets.js"

export const BEGIN = step("BEGIN")
export const BEGIN_READ_ONLY = step("BEGIN READ ONLY")
export const ROLLBACK = step("ROLLBACK")
const COMMIT = step("COMMIT")
/** A COMMIT that fails gives the session back to the pooler. This fails in its place, and keeps it. */
export const CHECK_CONSTRAINTS = step("SET CONSTRAINTS ALL IMMEDIATE")
// Releasing the savepoint makes the transaction writable again.
const ENTER_READ_ONLY = [step("SAVEPOINT read_only"), step("SET TRANSACTION READ ONLY")]
const LEAVE_READ_ONLY = [step("RELEASE read_only")]

/** What goes round one statement, apart from cleaning. */
export interface Frame {
  readonly before: ReadonlyArray<Step>
  readonly after: ReadonlyArray<Step>
  /** `before` opens a transaction that is the pool's own, and `after` ends it. */
  readonly wraps?: boolean
  /** The text gets a BEGIN at its end, so that a pooler leaves us the session until `after` has run. */
  readonly addsBegin?: boolean
  /** No transaction is open afterwards, so a pooler would give the session to somebody else. */
  readonly releases?: boolean
  /** Its failure would do the same, so a second packet opens the transaction that keeps the session. */
  readonly pinsBehind?: boolean
}

const bare: Frame = { before: [], after: [] }

const needsTopLevel = words("vacuum call cluster reindex discard lock declare")
const mayNeedTopLevel = /\b(concurrently|database|tablespace|system|subscription|commit|rollback)\b/i

/** Whether it means the same between BEGIN and COMMIT. A script is one transaction anyway. */
const fitsTransaction = ({ text }: Statement, traits: Traits): boolean =>
  !traits.controlsTransaction &&
  (!traits.single || traits.isQuery || !(needsTopLevel.has(traits.verb) || mayNeedTopLevel.test(text)))

export interface Footing {
  /** The borrower's transaction. */
  readonly transaction: "none" | "open" | "failed"
  /** The server's session is ours only while a transaction is open. */
  readonly shared: boolean
  /** The session has something of the loan's in it, and must not be lost. */
  readonly holds: boolean
}

export const frame = (statement: Statement, traits: Traits, { transaction, shared, holds }: Footing): Frame => {
  const open = transaction !== "none"
  const releases = shared && (traits.transaction === "ended" || (traits.transaction === "same" && !open))
  const commit = shared ? [CHECK_CONSTRAINTS, COMMIT] : [COMMIT]
  if (statement.readOnly && !open) {
    const endsItself = traits.transaction === "open" || traits.transaction === "ended"
    return endsItself
      ? { before: [BEGIN_READ_ONLY], after: [] }
      : { before: [BEGIN_READ_ONLY], after: commit, wraps: true, releases: shared }
  }
  if (statement.readOnly && !traits.controlsTransaction) return { before: ENTER_READ_ONLY, after: LEAVE_READ_ONLY }
  if (!releases) return bare
  if (!open && fitsTransaction(statement, traits)) return { before: [BEGIN], after: commit, wraps: true, releases }
  if (holds) return { ...bare, pinsBehind: true }
  if (!traits.single) return { before: [], after: commit, addsBegin: true, releases }
  // BEGIN takes in what the statement did, and COMMIT then stores it ahead of the cleaning.
  if (traits.transaction === "same") return { before: [], after: [BEGIN, COMMIT], releases }
  return { before: traits.commits && transaction === "open" ? [CHECK_CONSTRAINTS] : [], after: [], releases }
}

const SIMPLE_QUERY = 0x51

/** Fits what pg wrote into a packet. Where steps must follow, a simple query is sent in the form that allows that. */
export const seat = (
  messages: ReadonlyArray<Buffer>,
  traits: Traits,
  hasFollowers: boolean,
  addsBegin: boolean
): Passenger => {
  const first = messages[0]!
  if (first[0] !== SIMPLE_QUERY) return { messages: messages.slice(0, -1), endsPacket: false }
  if (!hasFollowers) return { messages, endsPacket: true }
  const text = first.toString("utf8", 5, first.length - 1)
  if (addsBegin) {
    return { messages: [encode((protocol) => protocol.query(`${text}\n;BEGIN`))], endsPacket: true, hidesBegin: true }
  }
  // COPY reads what follows it as data, and a $1 without a value is another error in the other form.
  if (!traits.single || traits.verb === "copy" || (traits.isQuery && /\$\d/.test(text))) {
    return { messages, endsPacket: true }
  }
  const extended = encode((protocol) => {
    protocol.parse({ text })
    protocol.bind({})
    protocol.describe({ type: "P" })
    protocol.execute({})
  })
  return { messages: [extended], endsPacket: false }
}
