specdec generate target=smollm2-360m prompt="When did Apollo 11 land?" 'grammar.regex=[0-9]{4}'
