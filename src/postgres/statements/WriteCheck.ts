import type { Statement, WireContext, WireEvents } from "../../session/Wire.js"
import type { Traits } from "../../sqltext/classify.js"
import { words } from "../../sqltext/tokens.js"
import type { Question } from "../connect/askEach.js"
import { type Step, step } from "../protocol/Request.js"

export const HAS_WRITTEN: Question = { text: "SELECT pg_catalog.txid_current_if_assigned()", columns: 1 }
const ASK_IF_WRITTEN = step(HAS_WRITTEN.text)
const neverWrites = words(
  "begin start commit end rollback abort savepoint release set reset show lock declare close listen"
)

/** Finds out whether a statement has written, for reads from replicas and for streams. */
export class WriteCheck {
  /** The server answers `HAS_WRITTEN`. */
  isSupported = false

  constructor(
    private readonly context: WireContext,
    private readonly events: WireEvents
  ) {}

  /** The step that asks, if anybody needs to know. Where it cannot follow the statement, a write is assumed. */
  after({ onWrite, internal, readOnly }: Statement, traits: Traits, canFollow: boolean): Step | undefined {
    if (!(this.context.watchesWrites || onWrite) || internal || readOnly) return undefined
    const wrote = (): void => {
      this.events.wrote()
      onWrite?.()
    }
    if (this.isSupported && canFollow && (traits.isQuery || traits.verb === "fetch"))
      return { bytes: ASK_IF_WRITTEN.bytes, count: 1, onRow: ([id]) => id !== null && wrote() }
    if (!traits.single || !neverWrites.has(traits.verb) || (traits.verb === "commit" && !traits.commits)) wrote()
    return undefined
  }
}
