// Where a planned fault strikes. As much as can be is real: the rollback, the commit, the sleep and the closed socket.
import { setImmediate } from "node:timers"
import { Effect } from "effect"
import { describeConnectFailure } from "../../diagnostics/words.js"
import type { Target } from "../../options/target.js"
import { WaitQueueFullError, WaitTimeoutError } from "../../pool/errors.js"
import { refuseSoon } from "../../pool/fibers.js"
import type { RunningPool } from "../../pool/startPool.js"
import type { Traits } from "../../sqltext/classify.js"
import type { Session } from "../Session.js"
import type { Done, Statement } from "../Wire.js"
import type { FaultList } from "./Faults.js"

export const sendWithFaults = (
  faults: FaultList,
  session: Session,
  statement: Statement,
  traits: Traits,
  done: Done<unknown>
): void => {
  const { wire, context, sandbox } = session
  const { dialect, classify } = context
  const sendOwn = (own: Statement, next: () => void): void =>
    wire.send({ ...own, settings: statement.settings }, classify(own.text), (error) => (error ? fail(error) : next()))
  const fail = (error: unknown): void => {
    session.noteError(error)
    statement.raw?.refuse(error)
    done(error)
  }
  const loseConnection = (): void => {
    // A sandbox must keep its connection.
    if (sandbox) {
      const error = dialect.imitateError("lost")
      statement.raw?.refuse(error)
      return session.kill(error)
    }
    // The statement is written, but never leaves the process. So the driver reports the loss as it does a real one.
    wire.socket.write = () => true
    wire.send(statement, traits, done)
    setImmediate(() => (wire.socket.emit("end"), wire.socket.destroy()))
  }
  const send = (): void =>
    session.cancelling ? fail(dialect.imitateError("cancelled")) : wire.send(statement, traits, done)

  const isCommit =
    traits.commits && traits.single && traits.verb !== "prepare" && session.inTransaction() && !wire.hasFailed
  const occasions = isCommit ? (["conflict", "commit-reply-lost"] as const) : traits.isQuery ? (["slow"] as const) : []
  const fault = faults.take(sandbox?.test, "connection-lost", ...occasions)
  if (fault?.kind === "commit-reply-lost") sendOwn({ text: "COMMIT" }, loseConnection)
  else if (fault?.kind === "connection-lost" || faults.isDown(sandbox?.test)) process.nextTick(loseConnection)
  else if (fault?.kind === "conflict") sendOwn({ text: "ROLLBACK" }, () => fail(dialect.imitateError("conflict")))
  else if (fault) sendOwn({ text: dialect.sleepSql(fault.millis / 1_000), serves: statement }, send)
  else wire.send(statement, traits, done)
}

/** The error that a caller would get at the end of its wait. It comes at once, so that no test has to move a clock. */
export const refuseBorrow = (
  faults: FaultList,
  running: Pick<RunningPool<Session, unknown>, "pool" | "settings">,
  { endpoints: [{ host, port }] }: Target,
  test: object | undefined
): Promise<never> | undefined => {
  const fault = faults.take(test, "down", "full")
  if (!fault) return undefined
  const { name: pool, maxWait } = running.settings
  const refused = Object.assign(new Error(`connect ECONNREFUSED ${host}:${port}`), { code: "ECONNREFUSED" })
  const finding =
    fault.kind === "down"
      ? ({ verdict: "unreachable", message: `Connects are failing: ${describeConnectFailure(refused)}` } as const)
      : ({ verdict: "full", message: "Every connection is in use." } as const)
  const diagnosis = { ...Effect.runSync(running.pool.diagnose), ...finding }
  const message = `Pool "${pool}" had no connection to lend, by the fault "${fault.kind}". [${finding.verdict}] ${finding.message}`
  const error =
    fault.kind === "full" && maxWait < Infinity
      ? new WaitQueueFullError({ pool, message })
      : new WaitTimeoutError({ pool, message, diagnosis, ...(fault.kind === "down" && { cause: refused }) })
  return new Promise((_, reject) => refuseSoon(reject, error))
}
