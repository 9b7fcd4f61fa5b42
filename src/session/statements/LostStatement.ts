import { commitAborted, type QueryError } from "../QueryError.js"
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
}

/** Tells the caller of the running statement. For a COMMIT that the server is being asked about, it waits for the answer. */
export const answerLoss = (job: Job, error: QueryError, commit: LostStatement["commit"], dialect: Dialect): void => {
  job.statement.raw?.refuse(error)
  if (!commit) return job.answer(error)
  void commit.then((status) => {
    if (status === "committed") job.answer(undefined, committed(dialect))
    else job.answer(status === "aborted" ? commitAborted(error.cause) : error)
  })
}
