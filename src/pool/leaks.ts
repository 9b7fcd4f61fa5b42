import { Effect } from "effect"
import { describeLoan } from "../diagnostics/diagnose.js"
import { describeSite } from "../diagnostics/site.js"
import { formatMillis } from "../diagnostics/words.js"
import type { Engine } from "./Engine.js"
import { reportLoan } from "./inspect.js"
import type { FiberLoan } from "./FiberLoan.js"

/**
 * Reports the loans that are overdue, then sleeps until the next could be. A loan made meanwhile falls due later
 * still, so a borrower has to wake this fiber only after a whole period without one.
 */
export const watchLeaks = <C, A>(engine: Engine<C, A>): Effect.Effect<void> =>
  Effect.gen(function* () {
    const { leakTimeout, name } = engine.settings
    const now = engine.background.now()
    const unreported = engine.state.loans.filter((loan) => !loan.held?.reportedAsLeak)
    const warnings: Array<string> = []
    let next = now + leakTimeout
    for (const loan of unreported) {
      if (loan.since + leakTimeout > now) {
        next = Math.min(next, loan.since + leakTimeout)
        continue
      }
      if (loan.held) loan.held.reportedAsLeak = true
      engine.meters.leaks.add()
      const report = reportLoan(engine, loan, false, now)
      warnings.push(
        `Possible leak in pool "${name}": ${report.site} has held a connection ${describeLoan(report)}. ` +
          "Release it sooner, or raise leakTimeout if this is meant to take so long."
      )
    }
    yield* Effect.forEach(warnings, (warning) => Effect.logWarning(warning))
    const borrows = engine.meters.waitTime.count
    yield* Effect.sleep(Math.ceil(next - now))
    if (engine.meters.waitTime.count === borrows) yield* engine.stirring
  })

export const logLeakReturned = <C, A>(engine: Engine<C, A>, loan: FiberLoan<C, A>, heldMillis: number): void => {
  const borrowed = `The connection that ${describeSite(loan.site)} borrowed`
  engine.background.fork(
    Effect.logInfo(`${borrowed} is back in pool "${engine.settings.name}" after ${formatMillis(heldMillis)}.`)
  )
}
