import { commitAborted, connectionLost } from "../QueryError.js"
import type { CommitStatus, Dialect } from "../Wire.js"
import type { Job } from "./StatementQueue.js"

/** The driver's result for a COMMIT. */
export const committed = (dialect: Dialect): object => ({ ...dialect.rolledBack(), command: "COMMIT" })

/** What is known of the borrower's statement that was running when its connection died. */
export class LostStatement {
  constructor(
    public mayBeStored: boolean,
    /** For a COMMIT that the server is being asked about. */
    readonly commit: Promise<CommitStatus> | undefined
  ) {
    void commit?.then((status) => (this.mayBeStored = status !== "aborted"))
  }

  /** Tells its caller, who for such a COMMIT waits until the server has answered. */
  answer(job: Job, cause: unknown, dialect: Dialect): void {
    const error = connectionLost(cause, true)
    job.statement.raw?.refuse(error)
    if (!this.commit) return job.answer(error)
    void this.commit.then((status) => {
      if (status === "committed") job.answer(undefined, committed(dialect))
      else job.answer(status === "aborted" ? commitAborted(cause) : error)
    })
  }
}
