import { writeFileSync } from "node:fs"
import type { Reporter, TestModule } from "vitest/node"

export interface Tally {
  passed: number
  failed: number
  /** How many tests were skipped for each reason. */
  readonly notRun: Record<string, number>
}

/** Ends a run with what it left out. The matrix asks for that as a file, and says it at its own end. */
export default class NotRunReporter implements Reporter {
  onTestRunEnd(modules: ReadonlyArray<TestModule>) {
    const tally: Tally = { passed: 0, failed: 0, notRun: {} }
    for (const test of modules.flatMap((module) => [...module.children.allTests()])) {
      const result = test.result()
      if (result.state === "passed" || result.state === "failed") tally[result.state]++
      else {
        const reason =
          (result.state === "skipped" && result.note) || "skipped by a filter, a condition or a failed hook"
        tally.notRun[reason] = (tally.notRun[reason] ?? 0) + 1
      }
    }
    if (process.env.TEST_TALLY_FILE) return writeFileSync(process.env.TEST_TALLY_FILE, JSON.stringify(tally))
    for (const [reason, count] of Object.entries(tally.notRun)) console.log(`Not run: ${count} × ${reason}`)
    console.log("Not run: other servers, driver versions, tracers and runtimes. `npm run test:matrix` runs those.")
  }
}
