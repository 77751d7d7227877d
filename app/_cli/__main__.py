from callboard._cli import main

raise SystemExit(main())
