// A database pool's side of batching: which statements count as reads, and how a session runs a batch of them.
import type { Fiber } from "#effect"
import { QueryStats } from "../../batch/QueryStats.js"
import type { Batching } from "../../batch/BatchedRead.js"
import { redact } from "../../sqltext/redact.js"
import type { Traits } from "../../sqltext/classify.js"
import type { Syntax } from "../../sqltext/tokens.js"
import type { LentConnection } from "../LentConnection.js"
import type { Session } from "../Session.js"
import { Job } from "./StatementQueue.js"
import type { BatchedRead } from "../Wire.js"
import { currentSettings } from "../settings/withSettings.js"

/** The stats hang on the classifier's entry for each text, so its LRU bounds them too. */
export class QueryStatsByText {
  private readonly known = new WeakMap<Traits, QueryStats | "seen" | "alone">()

  /** A text gets stats only at its second use, so that one-off texts with inline values cost nothing. */
  note(traits: Traits): QueryStats | undefined {
    const known = this.known.get(traits)
    if (typeof known === "object") return known
    if (known !== "alone") this.known.set(traits, !known ? "seen" : traits.mayBatch ? new QueryStats() : "alone")
    return this.of(traits)
  }

  of(traits: Traits): QueryStats | undefined {
    const known = this.known.get(traits)
    return typeof known === "object" ? known : undefined
  }
}

export const batchingOf = (syntax: Syntax): Batching<Session, LentConnection> => ({
  canBatch: ({ failure, busy, wire }) => !failure && !busy && wire.canBatch === true,
  runBatch: ({ session }, given, done) => {
    const batchedReads = given as ReadonlyArray<BatchedRead>
    for (const batchedRead of batchedReads) {
      batchedRead.settings = batchedRead.owner
        ? currentSettings.get(batchedRead.owner as Fiber)
        : batchedRead.read.statement.settings
    }
    const { text } = batchedReads[0]!.read.statement
    session.submit(new Job({ text, batchedReads, last: true }, (error) => done(error?.reason === "timeout")))
  },
  cancel: ({ session }) => session.interruptRunning(),
  describe: (read) => redact((read as BatchedRead["read"]).statement.text, syntax)
})
