import { mkdtempSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { install } from "./programs.js"

/** Installs missing servers, and makes the folder in which the run keeps an empty data directory for each. */
export const setup = () => {
  install()
  // Every project runs this, and they use the same folder.
  if (process.env.TEST_TEMPLATES) return
  const templates = (process.env.TEST_TEMPLATES = mkdtempSync(join(tmpdir(), "pool-templates-")))
  return () => {
    delete process.env.TEST_TEMPLATES
    rmSync(templates, { recursive: true, force: true })
  }
}
