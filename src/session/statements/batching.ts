// A database pool's side of batching: which statements count as reads, and how a session runs a batch of them.
import type { Fiber } from "#effect"
import { QueryStats } from "../../batch/QueryStats.js"
import type { Batching } from "../../batch/BatchedRead.js"
import { redact } from "../../sqltext/redact.js"
import type { Traits } from "../../sqltext/classify.js"
import type { LentConnection } from "../LentConnection.js"
import { markOutcome } from "../outcomeMarks.js"
import { rejected, scrub } from "../QueryError.js"
import type { Session } from "../Session.js"
import { Job } from "./StatementQueue.js"
import type { BatchedRead, Dialect, Read } from "../Wire.js"
import type { RequestSettings } from "../settings/requestSettings.js"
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

/** For Promise code, which gets its cause: the driver's own error. */
export class BatchedError extends Error {}

const settingsOf = ({ statement }: Read, owner: unknown): RequestSettings | undefined =>
  owner ? currentSettings.get(owner as Fiber) : statement.settings

export const batchingOf = (dialect: Dialect): Batching<Session, LentConnection> => ({
  admitting: ({ failure, busy, wire }) => {
    if (failure || busy || !wire.canBatch) return undefined
    // Behind a proxy a guard cannot be prepared, and so is slow. A batch is worth only one of those.
    let only: object | undefined
    return (read, owner) => {
      const guard = wire.guardOfRead!((read as Read).traits, settingsOf(read as Read, owner))
      return guard !== undefined && (wire.link === "direct" || guard === (only ??= guard))
    }
  },
  runBatch: ({ session }, given, done) => {
    const batchedReads = given as ReadonlyArray<BatchedRead>
    for (const batchedRead of batchedReads) batchedRead.settings = settingsOf(batchedRead.read, batchedRead.owner)
    const { text } = batchedReads[0]!.read.statement
    session.submit(new Job({ text, batchedReads, last: true }, (error) => done(error?.reason === "timeout")))
  },
  errorOf: ({ read, owner, error }) => {
    const { statement } = read as Read
    markOutcome(error, "not-stored")
    return owner && !statement.isOfPromise
      ? rejected(scrub(error, statement, dialect), statement, dialect.syntax)
      : new BatchedError("", { cause: error })
  },
  describe: (read) => redact((read as Read).statement.text, dialect.syntax)
})
